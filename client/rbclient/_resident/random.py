"""Random integers that are a function of a counter on the device. torch.compile traces this.

So a seed gives the same draws eager, compiled and captured, on any device. Products wrap.
"""

import torch
from torch import Tensor

from rbclient._resident.tracing import stored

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
    half = bits >> 1
    mask, low_mask = (1 << bits) - 1, (1 << half) - 1
    each_round = hashed(hashed(keys) + torch.arange(_ROUNDS, device=places.device)[:, None])
    for turn, keys in enumerate(stored(each_round)):
        if turn % 2 == 0:
            places = (places + (keys >> 1)) % sizes
        mixed = (places * ((keys >> 31) | 1) + (keys >> 9)) & mask
        mixed = mixed ^ ((((mixed >> half) + keys) * keys >> 40) & low_mask)
        places = stored(sizes - 1 - torch.where(places <= mask, mixed, places))
    return places
