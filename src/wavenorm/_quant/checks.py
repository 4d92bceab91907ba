"""Checks a quantizing call's arguments and fills in their defaults."""

from collections.abc import Mapping
from typing import Any

import torch

from wavenorm._checks import check_tensor
from wavenorm._errors import ArgumentError
from wavenorm._layout import Spec
from wavenorm._quant.formats import Format, check_format, resolve_format
from wavenorm._quant.norm import Inputs, QuantNorm, halves, row_inputs
from wavenorm._rows import checks as rows
from wavenorm._rows import norm as row_norm


def resolve(options: Any, inputs: Any, autocast: bool) -> Any:
    """Return what a call computes, or raise. `inputs` may be tensors or their specs."""
    count = len(rows.Options._fields)
    format = resolve_format(*options[count:], static_tensor=inputs.static_scale is not None)
    if getattr(inputs.input, "is_nested", False):
        raise ArgumentError("input may not be a nested tensor; quantize its `values()`")
    if len(inputs.input.shape) == 0:
        raise ArgumentError("input must have an axis to quantize, but it is a scalar")
    row_options = rows.Options(*options[:count])
    if not format.normalize:
        row_options = row_options._replace(normalized_shape=inputs.input.shape[-1:])
    norm = rows.resolve(row_options, row_inputs(inputs), autocast)
    if inputs.residual is None and options.residual_dtype is not None:
        raise ArgumentError(f"residual_dtype={options.residual_dtype} needs a residual, but residual is None")
    if options.out_dtype is not None and not format.keep_output:
        raise ArgumentError(
            f"out_dtype={options.out_dtype} needs keep_output=True; `quant` sets the codes' dtype"
        )
    _check_tensors(inputs, format)
    return QuantNorm._make((*norm, *format))


def check_against(both: Any, tensors: Mapping[str, Spec]) -> None:
    """Raise unless these tensors suit a call that was resolved earlier."""
    norm, format = halves(both)
    check_format(format, "static_scale" in tensors)
    rows.check_against(norm, {name: tensors[name] for name in row_norm.Inputs._fields if name in tensors})
    _check_tensors(Inputs(*map(tensors.get, Inputs._fields)), format)


def _check_tensors(inputs: Any, format: Format) -> None:
    input, smooth, static, ids = inputs.input, inputs.smooth_scale, inputs.static_scale, inputs.expert_ids
    leading, width = tuple(input.shape[:-1]), input.shape[-1]
    for name in ("input", "smooth_scale", "static_scale"):
        if getattr(inputs, name) is not None:
            check_tensor(name, getattr(inputs, name), input.device)
    if static is not None and any(size != 1 for size in static.shape):
        raise ArgumentError(f"static_scale must have one element, but has shape {tuple(static.shape)}")
    if ids is None:
        if smooth is not None and tuple(smooth.shape) != (width,):
            raise ArgumentError(
                f"smooth_scale must have shape {(width,)}, but has shape {tuple(smooth.shape)}"
            )
        return
    if format.normalize or format.keep_output or smooth is None:
        raise ArgumentError("expert_ids needs a smooth_scale, and takes no norm")
    if len(smooth.shape) != 2 or smooth.shape[1] != width:
        raise ArgumentError(
            f"smooth_scale must have shape (experts, {width}), but has shape {tuple(smooth.shape)}"
        )
    if ids.dtype not in (torch.int32, torch.int64) or ids.device != input.device:
        raise ArgumentError(
            f"expert_ids must be int32 or int64 on {input.device}, but is {ids.dtype} on {ids.device}"
        )
    if len(ids.shape) != len(input.shape) or tuple(ids.shape[:-1]) != leading:
        raise ArgumentError(
            f"expert_ids must have input's leading shape {leading} and then an axis of choices, "
            f"but has shape {tuple(ids.shape)}"
        )
