"""One table's fields twice: kept in the heap, and as a plain table holds them."""

import numpy as np

from rbclient import Bytes, Compressed, Field, Frames, Ragged, Text

FRAMES = [Frames(["obs", "next_obs"], axis=-1)]
HEAPED = {
    "t": Field((), "int64"),
    "tokens": Ragged(40, "int32", pad=-7, mean=40),
    "pairs": Ragged(6, "float32", 2, mean=6),
    "task": Text(30, mean=30),
    "blob": Bytes(9, mean=9),
    "obs": Compressed((6, 8, 4), "uint8", "lz4", 0.5),
    "next_obs": Compressed((6, 8, 4), "uint8", "lz4", 0.5),
    "state": Compressed((5, 3), "float64", "zstd", 0.5),
    "reward": Field(),
    "done": Field((), "bool"),
}
PLAIN = {key: entry.plain() for key, entry in HEAPED.items()}


def stack(t):
    return np.stack([np.arange(48, dtype=np.uint8).reshape(6, 8) * (t + n) for n in range(4)], -1)


def steps(first, end):
    ts = [t % 250 for t in range(first, end)]
    return {
        "t": np.arange(first, end),
        "tokens": [np.arange(t * 7 % 41) + t for t in ts],
        "pairs": [np.full((t % 7, 2), t / 4) for t in ts],
        "task": ["é" * (t % 16) for t in ts],
        "blob": [bytes([t, 0]) * (t % 5) for t in ts],
        "obs": np.stack([stack(t) for t in ts]),
        "next_obs": np.stack([stack(t + 1) for t in ts]),
        "state": np.stack([np.full((5, 3), t / 3) for t in ts]),
        "reward": np.ones(len(ts), np.float32),
        "done": np.array([t % 9 == 8 for t in ts]),
    }


def as_lists(tree):
    """For comparing with ==. Arrays keep their dtype."""
    if hasattr(tree, "keys") and hasattr(tree, "items"):
        return {key: as_lists(tree[key]) for key in list(tree.keys())}
    if isinstance(tree, tuple):
        return [as_lists(own) for own in tree]
    if hasattr(tree, "dtype"):
        return str(tree.dtype).removeprefix("torch."), tuple(tree.shape), tree.tolist()
    return tree
