"""Tensors as plain values: shapes, strides and the orders that memory formats stand for."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

VECTOR_BYTES = 16


class Spec(NamedTuple):
    """All that a plan may know about a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    aligned: bool = True
    # Whether memory holds the values' negatives, as in `z.conj().imag`.
    negated: bool = False

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of a dense tensor of this shape and dtype."""
        return self.numel * self.dtype.itemsize

    @property
    def extent(self) -> int:
        """The offset of the last element."""
        return sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def empty(self) -> torch.Tensor:
        """Allocate such a tensor."""
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


# A Spec's fields as a bare tuple, which takes a third of the time to build on every call.
Signature = tuple[Any, ...] | None


def signatures(tensors: Iterable[torch.Tensor | None]) -> list[Signature]:
    """Describe tensors that have memory."""
    return [
        None
        if t is None
        else (t.shape, t.stride(), t.dtype, t.device, not t.data_ptr() % VECTOR_BYTES, t.is_neg())
        for t in tensors
    ]


def spec_of(tensor: torch.Tensor) -> Spec:
    """Describe any tensor, fake and symbolic ones too, as if it were aligned."""
    return Spec(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)


def memory_order(like: Spec, memory_format: torch.memory_format) -> list[int]:
    """Return the axes of a tensor in that format, slowest first."""
    axes = list(range(len(like.shape)))
    if memory_format in (torch.channels_last, torch.channels_last_3d):
        return [0, *axes[2:], 1]
    expanded = any(size > 1 and stride == 0 for size, stride in zip(like.shape, like.strides, strict=True))
    if memory_format == torch.contiguous_format or expanded:
        return axes
    # An axis of size 1 has the stride of its slower neighbour, so a tie puts it second.
    return sorted(axes, key=lambda axis: (-like.strides[axis], 1 if like.shape[axis] == 1 else 0))


def dense(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, order: Sequence[int] | None = None
) -> Spec:
    """Describe a new tensor without gaps, whose axes lie in `order`, slowest first."""
    strides = [0] * len(shape)
    stride = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride
        stride = stride * torch.sym_max(shape[axis], 1)
    return Spec(tuple(shape), tuple(strides), dtype, device)


def dense_like(like: Spec, dtype: torch.dtype, memory_format: torch.memory_format) -> Spec:
    """Describe a new tensor of another's shape."""
    return dense(like.shape, dtype, like.device, memory_order(like, memory_format))
