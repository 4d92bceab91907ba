"""What the public row functions share: from their arguments to a call of the family, and back to results."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from wavenorm._core.errors import ArgumentError
from wavenorm._core.layout import only, present
from wavenorm._dispatch.buffers import as_bytes
from wavenorm._dispatch.call import call, check_dense
from wavenorm._dispatch.modes import warn_once
from wavenorm._rownorm.family import ROWS
from wavenorm._rownorm.norm import Options
from wavenorm._rownorm.operands import OPERANDS, SUM_TERMS
from wavenorm._rownorm.quant import formats
from wavenorm._rownorm.quant.quantized import Quantized
from wavenorm._rownorm.rope import description

# Each option's default, by its position. The first three have none.
_DEFAULTS = tuple(Options("", None, None))
_QUANT, _DROPOUT = map(Options._fields.index, ("quant", "dropout_p"))
DETACHED = (
    "a quantizing call gives its `residual` and `output` no gradient, though an input requires one. "
    "Call it under torch.no_grad(), or to train, call the plain norm and then wavenorm.quantize"
)


def row_call(
    tensors: dict[str, Any], options: tuple[Any, ...], dropout_p: Any = 0.0, rope: Any = None, out: Any = None
) -> Any:
    """Call the family, with the leading fields of `Options` and with three arguments that are seldom set."""
    if rope is not None or not isinstance(dropout_p, float) or dropout_p != 0:
        if rope is not None:
            tables, rope = description.unpack(rope)
            tensors |= tables
        options = (*options, *_DEFAULTS[len(options) : _DROPOUT], dropout_p, rope)
    if out is not None:
        tensors |= (
            _buffers(out, ("output", "sum")) if "residual" in tensors else _buffers((out,), ("output",))
        )
        _check_no_autograd(tensors)
    return call(ROWS, tensors, options)


def quantizing_call(
    tensors: dict[str, Any],
    options: Options,
    quant: formats.Quant,
    dropout_p: Any = 0.0,
    rope: Any = None,
    out: Any = None,
) -> Quantized:
    """Do the same for a call that quantizes."""
    tensors["static_scale"], format = formats.unpack(quant)
    keeps_sum = _keeps_sum(tensors, options)
    if detaches(tensors, options):
        warn_once(DETACHED)
    given = {} if out is None else _quantized_buffers(out, quant)
    tensors |= {name: as_bytes(each) for name, each in given.items()}
    results = row_call(tensors, (*options[:_QUANT], format), dropout_p, rope)
    halved = quant.dtype in (torch.float4_e2m1fn_x2, formats.INT4)
    odd = halved and bool(tensors["input"].shape[-1] // (1 + options.packed) % 2)
    data = _as_dtype(given.get("data", results[0]), _data_dtype(quant))
    scale = _as_dtype(given.get("scale", results[1]), quant.scale_dtype)
    residual, output = results[-1] if keeps_sum else None, results[2] if options.keep_output else None
    layout = (
        *formats.grouping(quant.group_size, quant.scale_layout),
        odd,
        *["int4"] * (quant.dtype == formats.INT4),
    )
    return Quantized(data, scale, residual, output, layout, quant.tensor_scale)


def detaches(tensors: Mapping[str, Any], options: Options) -> bool:
    """Return whether a call that quantizes returns a sum or an output that should have had a gradient."""
    if not (torch.is_grad_enabled() and (options.keep_output or _keeps_sum(tensors, options))):
        return False
    return _needs_gradients(only(tensors, *(OPERANDS if options.keep_output else SUM_TERMS)))


def _keeps_sum(tensors: Mapping[str, Any], options: Options) -> bool:
    return options.keep_residual and tensors.get("residual") is not None


def _data_dtype(quant: formats.Quant) -> torch.dtype:
    return torch.uint8 if quant.dtype == formats.INT4 else quant.dtype


def _as_dtype(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # A `torch.fx.Proxy` has no dtype to compare.
    is_done = dtype.itemsize > 1 or (isinstance(tensor, torch.Tensor) and tensor.dtype == dtype)
    return tensor if is_done else tensor.view(dtype)


def _buffers(out: Any, names: Sequence[str]) -> dict[str, torch.Tensor]:
    """Name the caller's buffers. One that is None, or left off the end, is allocated."""
    if not (is_tuple := isinstance(out, (tuple, list))) or len(out) > len(names):
        found = f"{len(out)} items" if is_tuple else type(out).__name__
        raise TypeError(f"out must be a tuple of the buffers for {', '.join(names)}, but got {found}")
    given = present(dict(zip(names, out, strict=False)))
    for each in given.values():
        check_dense("out", each)
        if each.is_nested:
            raise ArgumentError("out may not be a nested tensor")
    return given


def _quantized_buffers(out: Any, quant: formats.Quant) -> dict[str, torch.Tensor]:
    if isinstance(out, Quantized):
        _check_describes(out, quant)
    fields = (out.data, out.scale, out.residual, out.output) if isinstance(out, Quantized) else out
    given = _buffers(fields, ("data", "scale", "sum", "output"))
    _check_no_autograd(given)
    for name, dtype in (("data", _data_dtype(quant)), ("scale", quant.scale_dtype)):
        if name in given and given[name].dtype not in (dtype, *[torch.uint8] * (dtype.itemsize == 1)):
            raise ArgumentError(f"the buffer for {name} must be {dtype}, but is {given[name].dtype}")
    if "scale" in given and quant.scale_layout in formats.TILED and not given["scale"].is_contiguous():
        raise ArgumentError(f"the buffer for {quant.scale_layout} scales must be contiguous")
    return given


def _check_describes(out: Quantized, quant: formats.Quant) -> None:
    """Raise unless an earlier result will still dequantize rightly once its tensors are overwritten."""
    ours, theirs = out.tensor_scale, quant.tensor_scale
    are_tensors = isinstance(ours, torch.Tensor) or isinstance(theirs, torch.Tensor)
    if not (ours is theirs if are_tensors else ours == theirs):
        raise ArgumentError("out has another tensor_scale than quant; pass (out.data, out.scale) instead")
    if out._layout[:2] != formats.grouping(quant.group_size, quant.scale_layout):
        raise ArgumentError("out has another group_size or scale_layout than quant")


def _needs_gradients(tensors: Mapping[str, Any]) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(each, torch.Tensor) and each.requires_grad for each in tensors.values()
    )


def _check_no_autograd(tensors: Mapping[str, Any]) -> None:
    if _needs_gradients(tensors):
        raise ArgumentError(
            "out= records no gradients, but a tensor requires one; call it under torch.no_grad()"
        )


def hashable(shape: int | Sequence[int]) -> int | Sequence[int]:
    """Return `normalized_shape` in a form that can be part of a key."""
    return tuple(shape) if isinstance(shape, list) else shape


def required(residual: torch.Tensor | None) -> torch.Tensor:
    """Return the residual of an `add_` function, or raise."""
    if residual is None:
        raise TypeError("residual must be a tensor, but got None; without one, call the plain norm")
    return residual
