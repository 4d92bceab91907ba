"""Tensors as plain values: shapes, strides and the orders that memory formats stand for."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

VECTOR_BYTES = 16

_T = TypeVar("_T")


class TensorMeta(NamedTuple):
    """All that a plan may know about a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    aligned: bool = True
    # Whether the values are not in memory as they stand: `z.conj().imag`, or autograd's zeros.
    lazy: bool = False

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of a dense tensor of this shape and dtype."""
        return self.numel * self.dtype.itemsize

    @property
    def aligned_nbytes(self) -> int:
        """The room that it takes in a workspace, where the next tensor is aligned too."""
        return self.nbytes + -self.nbytes % VECTOR_BYTES

    @property
    def extent(self) -> int:
        """The offset of the last element."""
        return sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def span(self) -> int:
        """The bytes from its first element to the end of its last."""
        return self.numel and (self.extent + 1) * self.dtype.itemsize

    def empty(self) -> torch.Tensor:
        """Allocate such a tensor."""
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


Metas = Mapping[str, TensorMeta]
# A name and a TensorMeta's fields as a bare tuple, which takes a third of the time to build on every call.
Signature = tuple[Any, ...]


def signatures(tensors: Iterable[tuple[object, torch.Tensor | None]]) -> list[Signature]:
    """Describe those of some named, plain tensors that are present."""
    return [
        (
            name,
            t.shape,
            t.stride(),
            t.dtype,
            t.device,
            not (p := t.data_ptr()) % VECTOR_BYTES,
            not p or t.is_neg(),
        )
        for name, t in tensors
        if t is not None
    ]


def from_signatures(described: Iterable[Signature]) -> dict[str, TensorMeta]:
    """Return what `signatures` described, by name."""
    return {name: TensorMeta(*fields) for name, *fields in described}


def present(tensors: Mapping[str, _T | None]) -> dict[str, _T]:
    """Return the entries that are not None."""
    return {name: each for name, each in tensors.items() if each is not None}


def only(table: Mapping[str, _T], *names: str) -> dict[str, _T]:
    """Return those of some names that are in a table, in the order given."""
    return {name: table[name] for name in names if name in table}


def without(table: Mapping[str, _T], *names: str) -> dict[str, _T]:
    """Return a table less some names."""
    return {name: value for name, value in table.items() if name not in names}


def meta_of(tensor: torch.Tensor) -> TensorMeta:
    """Describe any tensor, fake and symbolic ones too, as if it were aligned."""
    return TensorMeta(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)


def metas_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, TensorMeta]:
    """Do the same for tensors by name."""
    return {name: meta_of(tensor) for name, tensor in tensors.items()}


def placed(tensors: Mapping[str, torch.Tensor]) -> dict[str, TensorMeta]:
    """Describe tensors with their alignment. Storage is aligned wherever it lives, so they need have none."""
    return {
        name: meta_of(each)._replace(aligned=each.storage_offset() * each.itemsize % VECTOR_BYTES == 0)
        for name, each in tensors.items()
    }


def holds(condition: Any) -> bool:
    """Return a condition, or False if it depends on a size that only the data will tell."""
    # Under `torch.jit.trace`, every size is a tensor.
    if isinstance(condition, (bool, torch.Tensor)) and not torch.compiler.is_compiling():
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def known(condition: Any) -> bool:
    """Return whether a condition on sizes holds for every input that the graph takes."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def memory_order(like: TensorMeta, memory_format: torch.memory_format) -> list[int]:
    """Return the axes of a tensor in that format, slowest first."""
    shape, strides, axes = like.shape, like.strides, list(range(len(like.shape)))
    if memory_format in (torch.channels_last, torch.channels_last_3d):
        return [0, *axes[2:], 1]
    if memory_format == torch.contiguous_format:
        return axes
    if any(holds(strides[axis] == 0) and holds(shape[axis] > 1) for axis in axes):
        return axes

    def slower(axis: int, other: int) -> bool:
        if holds(strides[axis] == strides[other]):
            # An axis of size 1 has the stride of its slower neighbour.
            return holds(shape[other] == 1) and not holds(shape[axis] == 1)
        return holds(strides[axis] > strides[other])

    # An insertion sort, since Dynamo cannot trace `sorted` on symbolic sizes.
    order: list[int] = []
    for axis in axes:
        place = len(order)
        while place > 0 and slower(axis, order[place - 1]):
            place -= 1
        order.insert(place, axis)
    return order


def dense(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, order: Sequence[int] | None = None
) -> TensorMeta:
    """Describe a new tensor without gaps, whose axes lie in `order`, slowest first."""
    strides = [0] * len(shape)
    stride = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride
        stride = stride if holds(shape[axis] == 0) else stride * shape[axis]
    return TensorMeta(tuple(shape), tuple(strides), dtype, device)


def dense_like(like: TensorMeta, dtype: torch.dtype, memory_format: torch.memory_format) -> TensorMeta:
    """Describe a new tensor of another's shape."""
    order = memory_order(like, memory_format)
    if len(order) > 3 and order[-1] == 1 and holds(like.shape[0] == 1):
        # A convolution takes an image for channels-last only if even a batch of one has the longest stride.
        order = [0, *(axis for axis in order if axis != 0)]
    return dense(like.shape, dtype, like.device, order)


def stored_like(
    value: torch.Tensor, input: torch.Tensor, dtype: torch.dtype, memory_format: torch.memory_format
) -> torch.Tensor:
    """Return a value as a tensor that is no view, with the strides that a kernel's result would have."""
    if value.is_nested:
        return value.to(dtype)
    if memory_format == torch.contiguous_format:
        return value.to(dtype, memory_format=torch.contiguous_format, copy=True)
    meta = dense_like(meta_of(input), dtype, memory_format)
    return value.new_empty_strided(meta.shape, meta.strides, dtype=dtype).copy_(value)


def dtype_name(dtype: torch.dtype) -> str:
    """Return "float16" for torch.float16."""
    return str(dtype).removeprefix("torch.")
