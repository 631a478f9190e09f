"""Compiled calls and whole updates, beside eager ones. Rows are state rows, served."""

import contextlib
import copy
import statistics

import torch
import torchrl.data as torchrl
from torch import nn

import rbclient
import report
from collector import collectors
from contenders import as_dict, as_tensordict
from crowding import served
from timing import Figure, ratio, take_turns, timed
from workloads import STATE

BATCH, WIDTH, GAMMA = 256, 256, 0.99


def turns_of(functions, *args):
    for function in functions:
        for _ in range(3):
            function(*args)
    return [timed(lambda function=function: function(*args)) for function in functions]


def extend_and_sample(rb):
    def step_of(rb):
        def step(rows):
            rb.extend(rows)
            return rb.sample(BATCH)

        return step

    def clone(rows):
        return {name: column.clone() for name, column in rows.items()}

    compiled = [torch.compile(call, fullgraph=True) for call in (step_of(rb), clone)]
    calls = [step_of(rb), *compiled]
    calls.append(lambda rows: (calls[0](rows), calls[2](rows)))
    turns = turns_of(calls, as_dict(STATE.rows(64)))
    for convert in (as_dict, as_tensordict):
        for compilable in (False, True):
            storage = torchrl.LazyTensorStorage(STATE.capacity, compilable=compilable)
            theirs = torchrl.ReplayBuffer(storage=storage, compilable=compilable)
            STATE.fill(lambda rows, theirs=theirs, convert=convert: theirs.extend(convert(rows)))
            step = torch.compile(step_of(theirs)) if compilable else step_of(theirs)
            turns += turns_of([step], convert(STATE.rows(64)))
    eager, compiled, clones, both, *peers = take_turns(turns)
    peers = [min(variants, key=statistics.median) for variants in (peers[::2], peers[1::2])]
    times = [eager, compiled, clones, both, *peers]
    ratios = [ratio(min(peers, key=statistics.median), compiled), ratio(compiled, both)]
    header = ["µs", "Eager", "Compiled", "Compiled clones", "Eager, then clones"]
    header += ["TorchRL", "TorchRL, compiled"]
    return report.table(
        [*header, "Speed-up over TorchRL", "Over eager, then clones"],
        [["extend 64, sample 256", *cells(times, ratios)]],
    )


def cells(times, ratios):
    return [report.cell(Figure.of(own)) for own in times] + [report.cell(r, "x") for r in ratios]


def mlp(inputs, outputs):
    layers = nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(WIDTH, outputs))


def target_of(batch, value):
    return batch["reward"] / 256 + GAMMA * ~batch["done"] * value


def dqn():
    net = mlp(17, 6)
    target = copy.deepcopy(net).requires_grad_(False)

    def loss(batch):
        value = target(batch["next_obs"] / 256).amax(1, keepdim=True)
        chosen = net(batch["obs"] / 256).gather(1, batch["action"].argmax(1, keepdim=True))
        return nn.functional.smooth_l1_loss(chosen, target_of(batch, value))

    return net, loss


def sac():
    actor, critics = mlp(17, 12), nn.ModuleList([mlp(23, 1), mlp(23, 1)])
    targets = copy.deepcopy(critics).requires_grad_(False)

    def value(obs):
        """The soft value under the target critics, so that only the actor gets its gradient."""
        mean, log_std = actor(obs).chunk(2, 1)
        noise, log_std = torch.randn_like(mean), log_std.clamp(-5, 2)
        action = torch.tanh(mean + noise * log_std.exp())
        log_p = (-(noise**2) / 2 - log_std - torch.log(1 - action**2 + 1e-6)).sum(1, keepdim=True)
        return torch.minimum(*[q(torch.cat([obs, action], 1)) for q in targets]) - 0.2 * log_p

    def loss(batch):
        with torch.no_grad():
            wanted = target_of(batch, value(batch["next_obs"] / 256))
        pair = torch.cat([batch["obs"], batch["action"]], 1) / 256
        errors = sum(nn.functional.mse_loss(q(pair), wanted) for q in critics)
        return errors - value(batch["obs"] / 256).mean()

    return nn.ModuleList([actor, critics]), loss


def whole_update(rb, learner):
    """The sample and the loss are one graph. Its backward and a fused Adam step follow."""

    def update_of(source, wrap):
        torch.manual_seed(0)
        nets, loss = learner()
        optimizer = torch.optim.Adam(nets.parameters(), 1e-5, fused=True)
        forward = wrap(lambda: loss(source()))

        def update():
            optimizer.zero_grad()
            forward().backward()
            optimizer.step()

        return update

    fixed, compile_whole = rb.sample(BATCH), torch.compile(fullgraph=True)
    updates = [
        update_of(lambda: rb.sample(BATCH), lambda call: call),
        update_of(lambda: rb.sample(BATCH), compile_whole),
        update_of(lambda: fixed, compile_whole),
    ]
    return turns_of(updates)


def main():
    torch.set_num_threads(1)
    with contextlib.ExitStack() as stack:
        address = served(stack)
        rb = rbclient.connect(address)
        calls, rows = extend_and_sample(rb), []
        running = stack.enter_context(collectors(address, 1))
        for learner in (dqn, sac):
            turns = whole_update(rb, learner)
            with running(1):
                eager, compiled, fixed = times = take_turns(turns, 25)
            ratios = ratio(compiled, eager), ratio(compiled, fixed)
            rows.append([learner.__name__.upper(), *cells(times, ratios)])
    header = ["µs an update", "Eager", "Compiled", "On a fixed batch", "Over eager", "Over fixed"]
    report.publish("compiled", calls, report.table(header, rows), name="costs.md")


if __name__ == "__main__":
    main()
