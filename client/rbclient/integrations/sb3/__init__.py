"""Each a `replay_buffer_class` for Stable-Baselines3's off-policy algorithms."""

from rbclient.integrations.sb3._buffer import ReplayBuffer
from rbclient.integrations.sb3._hindsight import HerReplayBuffer

__all__ = ["HerReplayBuffer", "ReplayBuffer"]
