"""Reading a table's files as docs/format.md describes them, with none of the project's code."""

import json
import struct
from types import SimpleNamespace

import numpy as np


def description_of(folder):
    with (folder / "header").open("rb") as file:
        page = file.read(4096)
    (length,) = struct.unpack_from("<I", page, 12)
    return json.loads(page[20:][:length])


def section(folder, name):
    file, offset, size = description_of(folder)["sections"][name]
    return np.memmap(folder / file, np.uint8, "r+")[offset:][:size]


def tree_of(folder):
    def padded(count):
        return -(-count // 8) * 8

    counts = [description_of(folder)["capacity"]]
    while len(counts) == 1 or counts[-1] > 1:
        counts.append(padded(counts[-1]) // 8)
    rest = section(folder, "priorities")

    def take(count, dtype):
        nonlocal rest
        taken, rest = np.split(rest, [padded(count) * np.dtype(dtype).itemsize])
        return taken.view(dtype)

    masses = take(counts[0], np.uint64).view(np.float32)[::2]
    sums = [take(count, np.float64) for count in counts[1:]]
    minima = [take(count, np.float32) for count in counts[1:]]
    return SimpleNamespace(masses=masses, sums=sums, minima=minima)


def assert_tree_exact(folder):
    """Every parent is, to the bit, what its children give. Returns the total."""
    tree = tree_of(folder)
    below, least_below = tree.masses.astype(np.float64), tree.masses
    for sums, minima in zip(tree.sums, tree.minima, strict=True):
        a, b, c, d = below.reshape(-1, 4, 2).transpose(1, 0, 2)
        below = ((a + b) + (c + d)).sum(1)
        least = np.where(least_below > 0, least_below, np.inf).reshape(-1, 8).min(1)
        assert np.array_equal(sums[: len(below)], below)
        assert np.array_equal(minima[: len(least)], np.where(least < np.inf, least, 0))
        below, least_below = sums, minima
    return tree.sums[-1][0]
