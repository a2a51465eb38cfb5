"""Faults for tensors on a GPU, which NumPy cannot reach."""

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from support import INTEGERS


def bits(tensor):
    """A flat view through which torch, not Bitmend, writes faults, and records nothing."""
    return from_dlpack(to_dlpack(tensor.detach())).view(-1).view(INTEGERS[tensor.element_size()])


def flip(tensor, index=0):
    bits(tensor)[index] ^= 1 << (8 * tensor.element_size() - 2)


def ruin(tensor):
    bits(tensor).bitwise_xor_(torch.randint_like(bits(tensor), 1, 8))


def wipe(tensor):
    """More than a tile's code can mend, so that the parity is needed."""
    bits(tensor)[1000:9000] = 0
