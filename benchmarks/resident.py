"""Resident tables beside TorchRL and a hand-written tensor buffer, on the CPU and on any GPU.

A step writes one state row for each of 1,024 envs, and samples 3-step returns.
"""

import itertools
import statistics
import sys

import torch
import torchrl.data as torchrl
from tensordict import TensorDict
from torchrl.envs.transforms import MultiStepTransform

import rbclient
import rbserver
import report
from timing import ratio, take_turns, timed
from workloads import STATE

ENVS, STEPS, GAMMA, CAPACITY = 1024, 3, 0.99, 1 << 20
BATCHES = 256, 32_768


class HandWritten:
    """As little as does the job. It checks nothing, and never draws an env's newest two steps."""

    def __init__(self, rows, device):
        self.rows = {key: own.new_zeros(CAPACITY, *own.shape[1:]) for key, own in rows.items()}
        self.step = torch.zeros((), dtype=torch.int64, device=device)
        self.envs, self.ahead = (torch.arange(n, device=device) for n in (ENVS, STEPS))
        self.powers = GAMMA**self.ahead

    def extend(self, rows):
        slots = self.step * ENVS % CAPACITY + self.envs
        for key, column in self.rows.items():
            column.index_put_((slots,), rows[key])
        self.step.add_(1)

    def sample(self, count, return_info):
        held = self.step.clamp(max=CAPACITY // ENVS)
        draws = torch.randint(2**62, (count,), device=held.device)
        first = (self.step - held) * ENVS + draws % ((held - STEPS + 1).clamp(min=1) * ENVS)
        slots = (first[:, None] + ENVS * self.ahead) % CAPACITY
        done = self.rows["done"][slots][..., 0]
        hops = torch.where(done, self.ahead, STEPS - 1).amin(1, keepdim=True)
        last, weights = slots.gather(1, hops)[:, 0], self.powers * (self.ahead <= hops)
        batch = {key: self.rows[key][slots[:, 0]] for key in ("obs", "action")}
        batch |= {key: self.rows[key][last] for key in ("next_obs", "done")}
        batch["reward"] = (self.rows["reward"][slots] * weights[..., None]).sum(1)
        return batch, {"discount": GAMMA * self.powers[hops[:, 0]] * ~batch["done"][:, 0]}


def rows_on(device):
    return {key: torch.from_numpy(own).to(device) for key, own in STATE.rows(ENVS).items()}


def filled(rb, rows, capacity=CAPACITY):
    for _ in range(capacity // ENVS + STEPS):
        rb.extend(rows)
    return rb


def ours(device, capacity=CAPACITY, sampler=None):
    options = {"layout": "env", "window": rbclient.NStep(STEPS, GAMMA), "sampler": sampler}
    rb = rbclient.ReplayBuffer(capacity, device=device, resident=True, **options)
    return filled(rb, rows_on(device), capacity)


def step_of(rb, rows, count):
    prioritized = isinstance(getattr(rb, "sampler", None), rbclient.Prioritized)

    def step():
        rb.extend(rows)
        batch, info = rb.sample(count, return_info=True)
        if prioritized:
            rb.update_priority(info, batch["reward"].abs())
        return batch, info["discount"]

    return step


def torchrl_steps(device, count, n_step):
    """Eager and compiled. It works its returns out as rows are written."""
    own = rows_on(device)
    outcome = {"obs": own["next_obs"], "reward": own["reward"], "done": own["done"]}
    outcome |= {"terminated": own["done"], "truncated": own["done"] & False}
    rows = TensorDict(obs=own["obs"], action=own["action"], next=outcome, batch_size=ENVS)
    rows = rows[:, None] if n_step else rows
    for compilable in (False, True):
        storage = torchrl.LazyTensorStorage(
            CAPACITY, device=device, compilable=compilable, ndim=1 + n_step
        )
        transform = MultiStepTransform(STEPS, GAMMA) if n_step else None
        rb = torchrl.ReplayBuffer(storage=storage, compilable=compilable, transform=transform)
        filled(rb, rows)

        def step(rb=rb):
            rb.extend(rows)
            return rb.sample(count)

        yield torch.compile(step) if compilable else step


def fastest(step, device):
    """Compiled, and on a GPU captured too."""
    step = torch.compile(step, fullgraph=True, dynamic=False)
    if device == "cpu":
        return step
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        results = step()
    return lambda: (graph.replay(), step, results)  # It keeps their tensors alive.


def turn_of(step, device):
    for _ in range(5):
        step()
    if not device.startswith("cuda"):
        return timed(step)

    def ten():
        for _ in range(10):
            step()
        torch.cuda.synchronize()

    turn = timed(ten)
    return lambda: turn() / 10


def measured(steps, device):
    return dict(zip(steps, take_turns([turn_of(s, device) for s in steps.values()]), strict=True))


def steps_table(device):
    rows, columns = rows_on(device), []
    small, large = ours(device), ours(device, 16 * CAPACITY)
    prioritized, by_hand = ours(device, sampler=rbclient.Prioritized()), HandWritten(rows, device)
    filled(by_hand, rows)
    for count in BATCHES:
        torch.compiler.reset()
        steps = {"Eager": step_of(small, rows, count)}
        tables = {"Compiled": small, "Hand-written": by_hand, "Prioritized": prioritized}
        for name, rb in {**tables, "16x the capacity": large}.items():
            steps[name] = fastest(step_of(rb, rows, count), device)
        for n_step, name in (True, "TorchRL"), (False, "TorchRL, 1 step"):
            steps[name], steps[f"{name}, compiled"] = torchrl_steps(device, count, n_step)
        times = measured(steps, device)
        column = {f"{name}, µs": f"{statistics.median(own):,.0f}" for name, own in times.items()}
        for name in "TorchRL", "TorchRL, 1 step":
            times[name] = min(times[name], times.pop(f"{name}, compiled"), key=statistics.median)
        for name, own in times.items():
            if name != "Compiled":
                column[f"{name} over compiled"] = f"{ratio(own, times['Compiled']).median:.2f}x"
        columns.append(column)
    print(f"\nOn {device}{'' if device == 'cpu' else ', where what compiles whole is captured'}:\n")
    lines = [[name, *(column[name] for column in columns)] for name in columns[0]]
    print(report.table(["Batch", *(f"{count:,}" for count in BATCHES)], lines))
    for rb in small, large, prioritized:
        share = rb.stats()["bytes"] / (rb.capacity * STATE.row_bytes)
        print(f"{rb.capacity:,} rows with {rb.sampler} take {share:.3f}x their own bytes.")


def mirror_table(device):
    """With state rows, and with those of a humanoid, whose observations have 376 numbers.

    On "meta" nothing is copied to a device, so that gives the host's share of each call.
    """
    lines, count = [], BATCHES[-1]
    for width, n in itertools.product((17, 376), (1, STEPS)):
        rows = rows_on("cpu") | {key: torch.randn(ENVS, width) for key in ("obs", "next_obs")}
        with rbserver.start(capacity=CAPACITY // 4) as server:
            writer = filled(rbclient.connect(server.address, layout="env"), rows, CAPACITY // 4)
            options = {"window": rbclient.NStep(n, GAMMA) if n > 1 else None, "device": device}
            steps = {}
            for resident in False, True:
                rb = rbclient.connect(server.address, resident=resident, **options)
                steps[resident] = lambda rb=rb, writer=writer, rows=rows: (
                    writer.extend(rows),
                    rb.sample(count, return_info=True),
                )
            host, mirror = measured(steps, device).values()
        cells = [f"{statistics.median(own):,.0f}" for own in (host, mirror)]
        lines.append([f"{width}, {n}", *cells, f"{ratio(host, mirror).median:.1f}x"])
    print(f"\nA served table, and {count:,} rows on {device}:\n")
    print(report.table(["Observation, steps", "Host table, µs", "Mirror, µs", "Speed-up"], lines))


for device in sys.argv[1:] or ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
    torch.set_num_threads(1 if device == "cpu" else torch.get_num_threads())
    steps_table(device)
    mirror_table("meta" if device == "cpu" else device)
