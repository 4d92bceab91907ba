"""The shape, strides and dtype of a quantizing call's results."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from wavenorm._integers import ceil_div
from wavenorm._layout import Spec, dense
from wavenorm._quant.formats import CODES, POWER_OF_TWO, TILED
from wavenorm._quant.norm import halves
from wavenorm._rows import buffers as rows


def values_shape(input: Sequence[int], expert_ids: Sequence[int] | None) -> tuple[int, ...]:
    """Return the shape of what is quantized, which has the input once for each chosen expert."""
    return tuple(input) if expert_ids is None else (expert_ids[-1], *input)


def group_count(width: int, group_size: int | None) -> int:
    """Return the scales in a row."""
    return 1 if group_size is None else ceil_div(width, group_size)


def padded(rows: int, groups: int, layout: str) -> tuple[int, int]:
    """Return the size of a tiled layout."""
    row_unit, group_unit = TILED[layout].padded_to
    return ceil_div(rows, row_unit) * row_unit, ceil_div(groups, group_unit) * group_unit


def forward_outputs(norm: Any, inputs: Mapping[str, Spec], _statistics: bool = False) -> dict[str, Spec]:
    """Describe the codes and scales, and the sum and the output if they are kept."""
    (row_norm, format), device = halves(norm), inputs["input"].device
    ids = inputs.get("expert_ids")
    *leading, width = values_shape(inputs["input"].shape, None if ids is None else ids.shape)
    groups = group_count(width, format.group_size)
    dtype = torch.uint8 if format.scale_dtype == POWER_OF_TWO else getattr(torch, format.scale_dtype)
    if format.scale_layout in TILED:
        scale = dense(padded(math.prod(leading), groups, format.scale_layout), dtype, device)
    else:
        order = [len(leading), *range(len(leading))] if format.scale_layout == "column" else None
        scale = dense((*leading, groups), dtype, device, order)
    outputs = {
        "data": dense((*leading, ceil_div(width * CODES[format.code].bits, 8)), torch.uint8, device),
        "scale": scale,
    }
    kept = {"sum": format.keep_residual, "output": format.keep_output}
    return outputs | {
        name: spec for name, spec in rows.forward_outputs(row_norm, inputs, False).items() if kept[name]
    }
