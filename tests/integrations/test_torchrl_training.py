"""The TorchRL adapter under TorchRL's collectors, trainer and losses."""

import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torchrl import data as theirs
from torchrl import modules, objectives, trainers
from torchrl.data import LazyTensorStorage, SliceSampler
from torchrl.envs import Compose, GymEnv, InitTracker, SerialEnv, TransformedEnv

from rbclient import connect
from rbclient.integrations import torchrl as ours
from rbclient.integrations.torchrl import TensorDictPrioritizedReplayBuffer, TensorDictReplayBuffer
from rbclient.integrations.torchrl._versions import WEIGHT_KEY
from torchrl_peer import AsyncCollector, Collector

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
@pytest.mark.wide
def test_a_collector_fills_it(env, ndim, extend_buffer):
    rb = TensorDictReplayBuffer(
        storage=LazyTensorStorage(999, ndim=ndim), sampler=SliceSampler(slice_len=4)
    )
    collector = Collector(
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
        other.extend(next(iter(Collector(cartpoles, q_policy(), **settings))))
    compiled = None if served else {"backend": "aot_eager"}
    collector = AsyncCollector(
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
            collector=Collector(cartpole, policy, frames_per_batch=20, total_frames=100),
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
    assert len(rb.sample(500)[WEIGHT_KEY].unique()) > 20  # The loss's errors came back.
    _, other, copy, _ = build()
    other.load_state_dict(hook.state_dict())
    assert len(copy) == 100 and torch.equal(copy["observation"], rb["observation"])


def trained(side, make_buffer, env, policy, loss, frames, **options):
    """The weights after a seeded run, in which `side` is the only thing that differs."""
    rb, optimizer = make_buffer(side), torch.optim.Adam(loss.parameters(), 3e-3)
    updater = objectives.SoftUpdate(loss, tau=0.03)
    env.set_seed(0)
    for batch in Collector(env, policy, frames_per_batch=50, total_frames=frames, **options):
        rb.extend(batch.unsqueeze(0) if loss_has_time(loss) else batch)
        for _ in range(4):
            losses = loss(sampled := rb.sample())
            sum(value for key, value in losses.items() if key.startswith("loss")).backward()
            optimizer.step()
            optimizer.zero_grad()
            updater.step()
            rb.update_tensordict_priority(sampled)
    return rb, torch.cat([weight.flatten() for weight in policy.parameters()]).detach()


def loss_has_time(loss):
    return isinstance(loss, objectives.DQNLoss)


def sac(side, make_buffer):
    torch.manual_seed(0)
    env = GymEnv("Pendulum-v1")
    net = torch.nn.Sequential(modules.MLP(3, 2, num_cells=[16]), NormalParamExtractor())
    actor = modules.ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=env.action_spec,
        distribution_class=modules.TanhNormal,
    )
    critic = modules.ValueOperator(modules.MLP(4, 1, num_cells=[16]), ["observation", "action"])
    loss = objectives.SACLoss(actor, critic)
    return trained(side, make_buffer, env, actor, loss, 250, init_random_frames=50)


def recurrent_dqn(side, make_buffer):
    torch.manual_seed(0)
    lstm = modules.LSTMModule(input_size=4, hidden_size=8, in_key="observation", out_key="embed")
    env = TransformedEnv(cartpole(), Compose(InitTracker(), lstm.make_tensordict_primer()))
    head = TensorDictModule(torch.nn.Linear(8, 2), ["embed"], ["action_value"])
    policy = TensorDictSequential(lstm, head, modules.QValueModule(spec=env.action_spec))
    loss = objectives.DQNLoss(policy, action_space=env.action_spec, delay_value=True)
    return trained(side, make_buffer, env, policy, loss, 200)


@pytest.mark.parametrize("train", [sac, recurrent_dqn])
@pytest.mark.wide
def test_a_run_ends_with_the_very_weights_that_torchrls_buffer_gives(train):
    def make_buffer(side):
        return side.TensorDictReplayBuffer(storage=LazyTensorStorage(150), batch_size=8)

    (rb, weights), (_, their_weights) = (train(side, make_buffer) for side in (ours, theirs))
    assert rb.accelerated and torch.equal(weights, their_weights)
    assert not torch.equal(
        weights,
        train(
            ours,
            lambda side: side.TensorDictReplayBuffer(storage=LazyTensorStorage(150), batch_size=9),
        )[1],
    )


@pytest.mark.slow
def test_sac_with_priorities_files_and_prefetch(tmp_path):
    def make_buffer(side):
        storage = theirs.LazyMemmapStorage(500, scratch_dir=tmp_path)
        return side.TensorDictPrioritizedReplayBuffer(
            alpha=0.7, beta=0.5, storage=storage, batch_size=32, prefetch=3, pin_memory=False
        )

    rb, weights = sac(ours, make_buffer)
    assert rb.accelerated and weights.isfinite().all()
    assert len(rb.sample()[WEIGHT_KEY].unique()) > 10


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MappoConfig", "MasacConfig"])
def test_a_benchmarl_task_ends_with_the_same_weights(name, monkeypatch, tmp_path):
    algorithms = pytest.importorskip("benchmarl.algorithms", reason="It needs TorchRL 0.11.")
    from benchmarl import environments, experiment, models

    def run(side):
        monkeypatch.setattr(
            algorithms.common, "TensorDictReplayBuffer", side.TensorDictReplayBuffer
        )
        config = experiment.ExperimentConfig.get_from_yaml()
        config.loggers, config.create_json, config.evaluation = [], False, False
        config.save_folder, config.max_n_frames, config.checkpoint_interval = tmp_path, 240, 240
        config.on_policy_collected_frames_per_batch = (
            config.off_policy_collected_frames_per_batch
        ) = 80
        config.on_policy_n_envs_per_worker = config.off_policy_n_envs_per_worker = 4
        config.on_policy_n_minibatch_iters, config.on_policy_minibatch_size = 2, 30
        config.off_policy_n_optimizer_steps, config.off_policy_memory_size = 4, 200
        run = experiment.Experiment(
            task=environments.VmasTask.BALANCE.get_from_yaml(),
            algorithm_config=getattr(algorithms, name).get_from_yaml(),
            model_config=models.MlpConfig.get_from_yaml(),
            seed=0,
            config=config,
        )
        run.run()
        assert list(tmp_path.rglob("checkpoint_240.pt"))
        return run.replay_buffers["agents"], torch.cat(
            [w.flatten() for w in run.policy.parameters()]
        )

    (rb, weights), (peer, their_weights) = run(ours), run(theirs)
    assert rb.accelerated and len(rb) == len(peer) and torch.equal(weights, their_weights)
