"""Adapts the calls that release 0.1.0 recorded under `torch.fx.symbolic_trace`, with tensors by position."""

from typing import Any

from wavenorm._channelnorm.family import CHANNELS
from wavenorm._dispatch.call import call
from wavenorm._dispatch.released import CHANNEL_OPERANDS, ROW_OPERANDS
from wavenorm._rownorm.family import ROWS

_OPERANDS = {
    "channel_norm": (*CHANNEL_OPERANDS, "batches"),
    "row_norm": ROW_OPERANDS,
    "row_norm_quant": (*ROW_OPERANDS, "smooth_scale", "static_scale", "expert_ids"),
}
# How many of a quantizing call's options are its norm's.
_NORM_OPTIONS = 13


def _call_by_name(name: str, inputs: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
    tensors = dict(zip(_OPERANDS[name], inputs, strict=False))
    if name == "channel_norm":
        return call(CHANNELS, tensors, options)
    norm = ROWS.options("layer" if options[0] else "rms", *options[1:_NORM_OPTIONS])
    if name == "row_norm":
        return call(ROWS, tensors, tuple(norm))
    normalizes, *format, keeps_sum, keeps_output = options[_NORM_OPTIONS:]
    norm = norm._replace(quant=tuple(format), keep_residual=keeps_sum, keep_output=keeps_output)
    found = call(ROWS, tensors, tuple(norm if normalizes else norm._replace(kind="none")))
    # Loading a graph traces it again, so this may be a proxy, which has no length.
    total = found[-1] if keeps_sum and tensors["residual"] is not None else None
    return found[0], found[1], total, found[2] if keeps_output else None
