"""Random integers that are a function of a counter on the device. torch.compile traces this.

So a seed gives the same draws eager, compiled and captured, on any device. Products wrap.
"""

import torch
from torch import Tensor

_ROUNDS = 6


def hashed(counts: Tensor) -> Tensor:
    """From 0 to 2**63 - 1. It is SplitMix64 with signed shifts, which saves masking them."""
    bits = counts * -0x61C8864680B583EB
    bits = (bits ^ (bits >> 30)) * -0x40A7B892E31B1A47
    bits = (bits ^ (bits >> 27)) * -0x6B2FB644ECCEEE15
    return bits ^ (bits >> 31)


def shuffled(places: Tensor, sizes: Tensor, keys: Tensor) -> Tensor:
    """Where each place goes in the permutation of `sizes` things that its key names.

    A round scrambles the places below the largest power of two that fits, and then reverses all, so
    that the next reaches the others. Unlike a Feistel network, it never leaves the range.
    """
    bits = (sizes.double() + 0.5).log2().long()
    mask, half = (1 << bits) - 1, ((bits + 1) >> 1).clamp(min=1)
    for turn in range(_ROUNDS):
        keys = hashed(keys + 1)
        if turn % 2 == 0:
            places = (places + (keys >> 1)) % sizes
        mixed = (places * ((keys >> 31) | 1) + (keys >> 9)) & mask
        places = sizes - 1 - torch.where(places <= mask, mixed ^ (mixed >> half), places)
    return places
