"""The TorchRL adapter under TorchRL's collectors, trainer and losses."""

import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl import collectors, modules, objectives, trainers
from torchrl.data import LazyTensorStorage, SliceSampler
from torchrl.envs import GymEnv, SerialEnv

from rbclient import connect
from rbclient.integrations.torchrl import TensorDictPrioritizedReplayBuffer, TensorDictReplayBuffer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def cartpole():
    return GymEnv("CartPole-v1")


def cartpoles():
    return SerialEnv(2, cartpole)


def q_policy():
    return modules.QValueActor(torch.nn.Linear(4, 2), spec=cartpole().action_spec)


def assert_slices_are_whole(rb):
    batch = rb.sample(400).reshape(100, 4)
    assert torch.equal(batch["observation"][:, 1:], batch["next", "observation"][:, :-1])
    assert batch["next", "truncated"][:, -1].all() and not batch["next", "done"][:, :-1].any()


@pytest.mark.parametrize("extend_buffer", [True, False])
@pytest.mark.parametrize(("env", "ndim"), [(cartpole, 1), (cartpoles, 2)])
def test_a_collector_fills_it(env, ndim, extend_buffer):
    rb = TensorDictReplayBuffer(
        storage=LazyTensorStorage(999, ndim=ndim), sampler=SliceSampler(slice_len=4)
    )
    collector = collectors.Collector(
        env,
        q_policy(),
        replay_buffer=rb,
        frames_per_batch=16,
        total_frames=70,
        extend_buffer=extend_buffer,
        compile_policy={"backend": "aot_eager"},
    )
    assert all(batch is None for batch in collector)
    assert len(rb) == (80 if extend_buffer else 70)
    assert_slices_are_whole(rb)
    collector.shutdown()


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.slow
def test_a_multi_async_collector_fills_it_and_wipes_nothing(serve, served):
    options = {"address": serve(capacity=1000).address} if served else {}
    rb = TensorDictReplayBuffer(
        storage=LazyTensorStorage(999, ndim=2), sampler=SliceSampler(slice_len=4), **options
    )
    settings = {"frames_per_batch": 16, "total_frames": 70}
    if served:  # Somebody else has begun to fill it.
        other = TensorDictReplayBuffer(storage=LazyTensorStorage(999, ndim=2), **options)
        other.extend(next(iter(collectors.Collector(cartpoles, q_policy(), **settings))))
    compiled = None if served else {"backend": "aot_eager"}
    collector = collectors.MultiAsyncCollector(
        [cartpoles] * 2, q_policy(), replay_buffer=rb, compile_policy=compiled, **settings
    )
    try:
        list(collector)
    finally:
        collector.shutdown()
    assert (rb.storage.max_size, len(rb) % 16, len(rb) >= 80 + 16 * served) == (1000, 0, True)
    assert "action_value" in rb.buffer.schema
    assert_slices_are_whole(rb)
    if served:
        assert connect(options["address"]).cursor == len(rb)  # No clear has moved it on.


def test_a_trainer_runs_dqn_through_it_and_resumes():
    def build():
        policy = q_policy()
        loss = objectives.DQNLoss(policy, action_space="one-hot")
        rb = TensorDictPrioritizedReplayBuffer(
            alpha=1, beta=1, storage=LazyTensorStorage(500), batch_size=16
        )
        trainer = trainers.Trainer(
            collector=collectors.Collector(cartpole, policy, frames_per_batch=20, total_frames=100),
            total_frames=100,
            frame_skip=1,
            optim_steps_per_batch=3,
            loss_module=loss,
            optimizer=torch.optim.Adam(loss.parameters()),
            progress_bar=False,
        )
        (hook := trainers.ReplayBufferTrainer(rb)).register(trainer)
        return trainer, hook, rb, policy

    trainer, hook, rb, policy = build()
    before = [weight.clone() for weight in policy.parameters()]
    trainer.train()
    assert not any(map(torch.equal, before, policy.parameters()))
    assert len(rb.sample(500)["priority_weight"].unique()) > 20  # The loss's errors came back.
    _, other, copy, _ = build()
    other.load_state_dict(hook.state_dict())
    assert len(copy) == 100 and torch.equal(copy["observation"], rb["observation"])


def test_it_feeds_sac():
    env = GymEnv("Pendulum-v1")
    net = torch.nn.Sequential(torch.nn.Linear(3, 2), NormalParamExtractor())
    actor = modules.ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=env.action_spec,
        distribution_class=modules.TanhNormal,
    )
    critic = modules.ValueOperator(modules.MLP(4, 1, num_cells=[8]), ["observation", "action"])
    loss = objectives.SACLoss(actor, critic)
    rb = TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=LazyTensorStorage(500))
    rb.extend(env.rollout(50, actor).detach())
    losses = loss(batch := rb.sample(64))
    (losses["loss_actor"] + losses["loss_qvalue"]).backward()
    rb.update_tensordict_priority(batch)
    assert all(weight.grad.isfinite().all() for weight in actor.parameters())
    assert len(rb.sample(500)["priority_weight"].unique()) > 10
