"""Random histories of writes, played into a table and into the plain model."""

import itertools

import numpy as np
import pytest
from hypothesis import strategies as st

from rbclient import Prioritized, ReplayBuffer, connect
from window_model import Model

# (writer, its envs, steps, episode length), or a cut of one of that writer's envs.
WRITE = st.tuples(
    st.integers(0, 1),
    st.lists(st.integers(0, 2), min_size=1, unique=True),
    st.integers(1, 9),
    st.integers(2, 12),
)
HISTORY = st.tuples(WRITE, st.lists(WRITE | st.tuples(st.integers(0, 1), st.integers(0, 2))))


PLACES = ["served", *(pytest.param(own, marks=pytest.mark.slow) for own in ("resident", "mirror"))]


def replay(address, place, capacity, history, **options):
    """Plays a history into a table and a model, and gives a handle with those options.

    Each row's `t` is its id in the model.
    """
    model, history = Model(capacity), (history[0], *history[1][:12])
    if place == "resident":  # It has one writer, whose envs step together.
        sampler, every = Prioritized(1), list(range(len(history[0][1])))
        table = ReplayBuffer(capacity, layout="env_time", sampler=sampler, resident=True)
        history = [(0, every, *rest) if rest else (0, envs) for _, envs, *rest in history]
        writers, rb = [table], table.view(**options)
    else:
        writers = [connect(address, f"t{capacity}", layout="env_time") for _ in "ab"]
        writers[0].clear()
        rb = connect(address, f"t{capacity}", timeout=0, resident=place == "mirror", **options)
    for writer, envs, *rest in history:
        if not rest:
            writers[writer].new_stream([envs])
            model.cut((writer, envs))
            continue
        count, period = rest
        t, done = np.zeros((2, len(envs), count), np.int64)
        for step, (n, env) in itertools.product(range(count), enumerate(envs)):
            done[n, step] = (len(model.rows) * 7 + 3) % period == 0
            t[n, step] = model.write((writer, env), done[n, step])
        rows = {"t": t, "next_t": t + 1, "reward": np.float32(t), "done": done == 1}
        rows["discount"] = np.float32(t % 3) / 2
        rows["truncated"] = rows["done"] & (t % 2 == 0)
        writers[writer].extend(
            rows, streams=None if place == "resident" else envs, priority=t % 3 + 1
        )
    return model, rb
