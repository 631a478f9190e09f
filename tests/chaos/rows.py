"""Rows that prove themselves whole, and the checks of what learners get."""

import numpy as np

ENVS = 2
EPISODE = 13
OFFSETS = [-3, -1, 0, 2]
SHORT_KEYS = ["key", "reward", "done", "next_key", "goal"]  # They are copied in another way.
_FRAMES, _PATTERN = np.arange(8)[:, None], np.arange(1, 33)
_LATENT = np.arange(1, 65)


def key_of(writer, env, step):
    """Never zero, so that a blank row fails."""
    return (writer * ENVS + env + 1) << 32 | step


def _payload(key):
    """Eight frames, four of which the step before has too."""
    return (4 * key[..., None, None] + _FRAMES) * _PATTERN


def make(writer, first_step, steps):
    """[ENVS, steps] rows. The long fields come first and last, so that any overlap shows."""
    key = key_of(writer, np.arange(ENVS)[:, None], np.arange(first_step, first_step + steps))
    payload = _payload(key)
    return {
        "latent": latent_of(key, 0),
        "obs": payload,
        "key": key,
        "reward": np.ones(key.shape, np.float32),
        "done": _ends(key),
        "next_key": key,
        "next_obs": payload,
        "goal": key,
        "echo": latent_of(key, 0),
    }


def latent_of(key, version):
    """For two fields that are always updated together. Padding, whose key is 0, gets zeros."""
    return (key * (2 * version + 1))[..., None] * _LATENT


def priority_of(key, updated):
    """Each row has two priorities of its own: one that it is written with, and one from updates."""
    return key % 61 + 1 + 0.5 * updated


def _ends(key):
    return key % 2**32 % EPISODE == EPISODE - 1


def _matches(payload, key):
    return (payload == _payload(key)).all((-1, -2)) & (key >> 32 > 0)


def count_torn(batch, info):
    """The rows, slices or n-step returns of a batch that nobody could have written."""
    key, last = batch["key"], batch["next_key"]
    good, blank = (batch["done"] == _ends(last)) & (key >> 32 > 0), key == 0
    if list(batch) != SHORT_KEYS:
        good &= _matches(batch["obs"], key) & _matches(batch["next_obs"], last)
        first = batch["latent"][..., :1]
        good &= ((batch["latent"] == first * _LATENT) & (batch["echo"] == batch["latent"])).all(-1)
        good &= first[..., 0] % np.maximum(2 * key, 1) == key
        blank &= ~batch["obs"].any((-1, -2)) & ~batch["echo"].any(-1)
    later = batch["goal"] - key
    good &= (later >= 0) & (
        later <= (EPISODE - 1 - key % 2**32 % EPISODE) * info.get("hindsight", 0)
    )
    steps = last - key + 1
    good &= batch["reward"] == steps
    if "discount" in info:  # Gamma is 1.
        good &= (steps >= 1) & (key % 2**32 // EPISODE == last % 2**32 // EPISODE)
        good &= info["discount"] == ~batch["done"]
    else:
        good &= steps == 1
    if "mask" in info:
        real = info["mask"]
        follows = (np.diff(key) == 1) & ~batch["done"][:, :-1] & real[:, :-1]
        starts = real & ~np.pad(follows, ((0, 0), (1, 0)))
        good = np.where(real, good, blank).all(1) & (starts.sum(1) == 1)
    if "priority_weight" in info:
        good &= (info["priority_weight"] > 0) & (info["priority_weight"] <= 1)
    return int((~good).sum())


def count_misplaced(batch, info):
    """The same for a batch in which "key" has OFFSETS."""
    own, real = batch["next_key"][:, None], info["mask"]["key"]
    in_episode = (own + OFFSETS) % 2**32 // EPISODE == own % 2**32 // EPISODE
    good = (batch["key"] == (own + OFFSETS) * real) & (in_episode | ~real)
    return int((~(good.all(1) & _matches(batch["obs"], own[:, 0]))).sum())
