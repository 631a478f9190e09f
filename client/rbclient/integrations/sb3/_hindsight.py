"""Hindsight experience replay, by the kernels or, where they lack an option, by its own code."""

import functools
from typing import Any

import numpy as np
from stable_baselines3.her import her_replay_buffer as theirs

import rbclient
from rbclient._rows.trees import build, take_apart
from rbclient.integrations.sb3._buffer import KEYS, ReplayBuffer, following_numpy
from rbserver import values
from rbserver.errors import ArgumentError, Empty


class _NoEpisode(Empty, RuntimeError):
    """Stable-Baselines3 raises the second."""


class HerReplayBuffer(ReplayBuffer, theirs.HerReplayBuffer):  # type: ignore[misc]
    """`stable_baselines3.HerReplayBuffer`, with the options of `ReplayBuffer` but `n_steps`.

    >>> from stable_baselines3 import DQN
    >>> from stable_baselines3.common.envs import BitFlippingEnv
    >>> model = DQN("MultiInputPolicy", BitFlippingEnv(4), replay_buffer_class=HerReplayBuffer)
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        env: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: Any = "future",
        copy_info_dict: bool = False,
        **options: Any,
    ) -> None:
        if options.get("n_steps", 1) != 1:
            raise ArgumentError("HerReplayBuffer relabels single steps. Leave out n_steps.")
        spaces, flags = (
            (observation_space, action_space),
            (optimize_memory_usage, handle_timeout_termination),
        )
        super().__init__(buffer_size, *spaces, device, n_envs, *flags, **options)
        name = str(getattr(goal_selection_strategy, "name", goal_selection_strategy)).lower()
        values.choice("goal_selection_strategy", name, tuple(theirs.KEY_TO_GOAL_STRATEGY))
        self.goal_selection_strategy = theirs.KEY_TO_GOAL_STRATEGY[name]
        self.env, self.copy_info_dict, self.n_sampled_goal = env, copy_info_dict, n_sampled_goal
        self.her_ratio = 1 - 1 / (n_sampled_goal + 1)
        hooks = ("_get_real_samples", "_get_virtual_samples", "_sample_goals")
        has_hook = any(getattr(type(self), n) is not getattr(HerReplayBuffer, n) for n in hooks)
        self._by_its_code = copy_info_dict or name == "episode" or has_hook
        self._running = np.zeros(n_envs, np.int64)  # The steps of each env's unfinished episode.
        if not self._by_its_code:
            return
        if self._served:
            raise ArgumentError(
                'copy_info_dict and the strategy "episode" keep notes that other processes would '
                "not update. Leave them out, or address."
            )
        shape = self.buffer_size, n_envs
        self.infos = np.full(shape, {})
        self.ep_start, self.ep_length = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        self._current_ep_start = np.zeros(n_envs, np.int64)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        step = self.pos if self._by_its_code else 0
        super().add(obs, next_obs, action, reward, done, infos)
        ended = self._for_each_env(done, bool, ())
        self._running = np.where(ended, 0, self._running + 1)
        if not self._by_its_code:
            return
        for env in np.flatnonzero(self.ep_length[step]):  # Those episodes are no longer whole.
            lost = self.ep_start[step, env] + np.arange(self.ep_length[step, env])
            self.ep_length[lost % self.buffer_size, env] = 0
        self.ep_start[step] = self._current_ep_start
        if self.copy_info_dict:
            self.infos[step] = infos
        for env in np.flatnonzero(ended):
            self._compute_episode_length(env)

    def reset(self) -> None:
        super().reset()
        self._running[:] = 0
        if self._by_its_code:
            self.ep_length[:] = self._current_ep_start[:] = 0

    def truncate_last_trajectory(self) -> None:
        """`load_replay_buffer` calls it, since the envs begin anew."""
        if self._by_its_code:
            super().truncate_last_trajectory()
        elif not self._served and len(envs := np.flatnonzero(self._running)):
            self.dones[self.pos - 1, envs] = True
            self.timeouts[self.pos - 1, envs] = self.handle_timeout_termination
        self.buffer.new_stream()
        self._running[:] = 0

    def _reward(self, achieved: Any, goal: Any) -> Any:
        infos: list[Any] = [{} for _ in goal]
        rewards = self.env.env_method("compute_reward", achieved, goal, infos, indices=[0])
        return np.asarray(rewards[0], np.float32)

    @functools.cached_property
    def _reader(self) -> rbclient.ReplayBuffer:
        goals: Any = [("obs", "desired_goal"), ("next_obs", "desired_goal")]
        strategy = self.goal_selection_strategy.name.lower()
        achieved = "next_obs", "achieved_goal"
        window = rbclient.Hindsight(goals, achieved, self._reward, self.her_ratio, strategy)
        return following_numpy(self.buffer.view(window=window, seed=0))

    def sample(self, batch_size: int, env: Any = None) -> Any:
        if self._by_its_code:
            return theirs.HerReplayBuffer.sample(self, batch_size, env)
        if self._served:
            return self._samples(self._reader.sample(batch_size, keys=KEYS), env)
        if self._running.min() >= len(self.buffer) // self.n_envs:
            raise _NoEpisode(
                "Unable to sample before the end of the first episode. Raise learning_starts."
            )
        kept: list[list[Any]] = []
        end, left = int(self.buffer.cursor), batch_size
        while left:  # Rows of unfinished episodes are drawn again.
            batch, info = self._reader.sample(batch_size, keys=KEYS, return_info=True)
            age, envs = divmod(end - 1 - info["row_id"], self.n_envs)
            finished = np.flatnonzero(age >= self._running[self.n_envs - 1 - envs])[:left]
            leaves: list[Any] = []
            outline = take_apart(batch, leaves)
            kept.append([leaf[finished] for leaf in leaves])
            left -= len(finished)
        joined = [np.concatenate(parts) for parts in zip(*kept, strict=True)]
        return self._samples(build(outline, joined, None), env)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"env": None}
