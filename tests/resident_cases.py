"""Every sampler and window that a resident table has, and a step that uses all its calls."""

import torch

from rbclient import (
    NStep,
    Offsets,
    Prioritized,
    Recent,
    ReplayBuffer,
    Slice,
    Uniform,
    WithoutReplacement,
)

SAMPLERS = {
    "uniform": Uniform,
    "prioritized": Prioritized,
    "passes": WithoutReplacement,
    "recent": lambda: Recent(12),
}
WINDOWS = {
    "row": None,
    "n-step": NStep(3),
    "slice": Slice(3),
    "short": Slice(5, pad="short"),
    "tail": Slice(5, pad="tail", before=2, fill="edge"),
    "offsets": Offsets({"next_obs": [-1, 0, 2]}),
    "next-of": NStep(2, next_of="note", discount_key="reward"),
}


def resident(capacity, sampler="uniform", window="row", **options):
    options = {"resident": True, "layout": "env_time", "seed": 3, **options}
    return ReplayBuffer(capacity, sampler=SAMPLERS[sampler](), window=WINDOWS[window], **options)


def steps(t, device=None):
    """Four steps of two envs. The first env's episodes have two steps, and the other's eight."""
    obs = torch.arange(8.0, device=device).view(2, 4) + 8 * t
    done = (obs % 8 == 1) | (obs % 8 == 3) | (obs % 16 == 15)
    return {"obs": obs, "reward": obs % 3, "next_obs": obs + 1, "done": done, "note": obs * 0}


def step(rb, rows):
    rb.extend(rows)
    batch, info = rb.sample(5, return_info=True)
    if isinstance(rb.sampler, Prioritized):
        rb.update_priority(info, batch["obs"] % 5 + 1, reduce="mean")
    rb.update(info, {"note": batch["note"] + 1})
    return batch, info
