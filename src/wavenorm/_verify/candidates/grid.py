"""Meta tensors of every alignment, and the sweep over them that each family's candidates take."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from wavenorm._core.schedule import Pass
from wavenorm._dispatch.modes import KERNEL_DTYPES
from wavenorm._functions import bind, passes_of
from wavenorm._plan import KEPT_IN_PLANS

Arguments = dict[str, Any]
# Added to a multiple of 8, these give sizes of each alignment.
REMAINDERS = (0, 4, 2, 1)
# Kinds that leave the dtype open get the first.
DTYPES = sorted(KERNEL_DTYPES, key=lambda dtype: dtype != torch.bfloat16)


def passes(function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Pass]:
    """Return a call's forward pass, and any backward pass as autograd runs it and as `plan` gives it."""
    bound = bind(function, args, kwargs)
    found = passes_of(*bound)
    planned = passes_of(*bound, kept=KEPT_IN_PLANS) if not bound[1].keys().isdisjoint(KEPT_IN_PLANS) else []
    return found + [each for each in planned if each not in found]


def meta(*shape: int, dtype: torch.dtype, grad: bool = True) -> Tensor:
    """Return a tensor that has no memory. A float requires a gradient."""
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad and dtype.itemsize > 1)


def views(shape: Sequence[int], dense_axis: int, dtype: torch.dtype) -> Iterator[Tensor]:
    """Yield a packed tensor, and then views whose pitch or pointer has each other alignment."""
    size = shape[dense_axis]
    whole = size + -size % 8
    paddings = [(8 + each, 0) for each in REMAINDERS[1:]] + [(8, 1)] if size == whole else [(0, 0)]
    yield view(shape, dense_axis, dtype, size, 0)
    yield from (view(shape, dense_axis, dtype, whole + extra, start) for extra, start in paddings)


def view(shape: Sequence[int], dense_axis: int, dtype: torch.dtype, pitch: int, start: int) -> Tensor:
    """Return a slice from `start` on of a tensor whose dense axis has `pitch` elements."""
    others = [size for axis, size in enumerate(shape) if axis != dense_axis]
    sliced = meta(*others, pitch, dtype=dtype, grad=False)[..., start : start + shape[dense_axis]]
    return sliced.movedim(-1, dense_axis).requires_grad_(dtype.itemsize > 1)


def sweep(
    shapes: Sequence[Sequence[int]], dense_axis: int, options: Callable[[Tensor], Sequence[Arguments]]
) -> Iterator[tuple[Tensor, Arguments]]:
    """Yield each shape in each dtype and view with the first options, and packed with the others."""
    for shape, dtype in itertools.product(shapes, DTYPES):
        packed, *others = views(shape, dense_axis, dtype)
        plain, *fused = options(packed)
        yield from ((each, plain) for each in (packed, *others))
        if dtype == DTYPES[0]:
            yield from ((packed, plain | each) for each in fused)
            # Inference, and training with the parameters or the input frozen.
            constants = {name: plain[name].detach() for name in ("weight", "bias") if plain[name] is not None}
            frozen = packed.detach()
            yield from ((frozen, plain | constants), (packed, plain | constants), (frozen, plain))


def sizes(*multiples: int) -> list[int]:
    """Return a size of each alignment above each multiple of 8."""
    return [size + remainder for size in multiples for remainder in REMAINDERS]


def like(input: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return a tensor with the input's shape and order of axes."""
    return torch.empty_like(input, dtype=dtype, requires_grad=True)
