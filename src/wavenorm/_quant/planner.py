"""Turns a quantizing call into launches of the row kernel. Nothing here touches a device."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch

from wavenorm._axes import UNIT
from wavenorm._integers import ceil_div, pow2
from wavenorm._kernels.arguments import Codec, Limits, Operand
from wavenorm._layout import Spec, dense
from wavenorm._planning import Shape, finish, without
from wavenorm._quant.buffers import forward_outputs, group_count, values_shape
from wavenorm._quant.formats import CODES, POWER_OF_TWO, TILED, Format
from wavenorm._quant.norm import RESULTS, halves
from wavenorm._rows import planner as rows
from wavenorm._rows.grid import Grid
from wavenorm._rows.norm import Inputs, RowNorm
from wavenorm._rows.problem import RowProblem, describe, statistics_shape
from wavenorm._rows.tiles.forward import forward_tiling, split_tiling
from wavenorm._rows.tiles.shapes import Tiling
from wavenorm._schedule import Buffers, Launch, Schedule, redirected
from wavenorm._target import Target

# The widest group that a block of every tile can hold.
_MAX_GROUP = 2048
_BETWEEN = "unquantized"


def plan_forward(both: Any, inputs: Mapping[str, Spec], _statistics: bool, target: Target) -> Schedule:
    """Plan a quantizing call. Results that are among the inputs are the caller's buffers."""
    (norm, format), shape = halves(both), inputs["input"].shape
    wanted = forward_outputs(both, inputs)
    outputs, given = without(wanted, *inputs), tuple(name for name in RESULTS if name in inputs)
    tensors = {**inputs, **outputs}
    if 0 in values_shape(shape, inputs["expert_ids"].shape if "expert_ids" in inputs else None):
        return Schedule(target.name, Buffers(inputs, outputs, filled=_empty_scales(format, tensors["scale"])))
    # A group that covers the row is the row.
    size = None if (format.group_size or shape[-1]) >= shape[-1] else format.group_size
    if size is not None and not (1 < size == pow2(size) <= _MAX_GROUP):
        return Schedule(
            target.name,
            reason=f"the kernels take groups of a power of two from 2 to {_MAX_GROUP}, not of {size}",
        )

    filled, row_count = {}, math.prod(wanted["data"].shape[:-1])
    if format.scale_layout in TILED and wanted["scale"].numel > row_count * group_count(shape[-1], size):
        filled["scale"] = float(TILED[format.scale_layout].padding)
    format = format._replace(group_size=size)
    if not format.normalize or (norm.start, norm.groups) == (len(shape) - 1, 1):
        launches, scratch = _fused(norm, format, tensors, target)
        return finish(target, launches, Buffers(inputs, outputs, scratch, updated=given, filled=filled))

    # The statistics run along other axes than the scales, so a float32 result goes between two plans.
    between = dense(shape, torch.float32, inputs["input"].device)
    read = {name: tensors[name] for name in (*Inputs._fields, "sum") if name in tensors}
    first = rows.plan_forward(
        norm._replace(out_dtype=torch.float32),
        {**read, "output": between},
        False,
        target,
        keep_sum=format.keep_residual,
    )
    last = norm._replace(
        start=len(shape) - 1,
        stop=len(shape),
        groups=1,
        rounding=None,
        activation=None,
        gate_first=False,
        weight_offset=0.0,
    )
    launches, scratch = _fused(
        last, format._replace(normalize=False), {**without(tensors, *read), "input": between}, target
    )
    launches = [redirected(each, "output", _BETWEEN) for each in first.launches] + [
        redirected(each, "input", _BETWEEN) for each in launches
    ]
    scratch = {**first.buffers.scratch, **scratch, _BETWEEN: between}
    buffers = Buffers(inputs, outputs, scratch, first.buffers.copies, given, filled)
    return finish(target, launches, buffers) if first.reason is None else first


def _empty_scales(format: Format, scale: Spec) -> dict[str, float]:
    """Rows of no width have the scale of an all-zero row."""
    if format.static_value is not None:
        return {"scale": format.static_value}
    return {"scale": 0.0 if format.scale_dtype == POWER_OF_TWO else torch.finfo(scale.dtype).tiny}


def _fused(
    norm: RowNorm, format: Format, tensors: Mapping[str, Spec], target: Target
) -> tuple[list[Launch], dict[str, Spec]]:
    """Return launches that quantize a norm over the last axis, and their scratch tensors."""
    specs, input = without(tensors, "static_scale"), tensors["input"]
    if "expert_ids" in tensors:
        # Each choice of an expert is another row on the same input. The ids pick rows of `smooth_scale`.
        ids, smooth = tensors["expert_ids"], tensors["smooth_scale"]
        input = input._replace(shape=values_shape(input.shape, ids.shape), strides=(0, *input.strides))
        specs["expert_ids"] = ids._replace(
            shape=(*input.shape[:-1], 1), strides=(ids.strides[-1], *ids.strides[:-1], 0)
        )
        specs["smooth_scale"] = smooth._replace(shape=smooth.shape[1:], strides=smooth.strides[1:])
        norm = norm._replace(start=norm.start + 1, stop=norm.stop + 1)
    numbered = dense(statistics_shape(input.shape, norm), torch.float32, input.device)
    tiled = format.scale_layout in TILED
    problem = describe(
        norm, {**specs, "input": input, "rstd": numbered, **({"scale": numbered} if tiled else {})}
    )

    static = "static_scale" in tensors or format.static_value is not None
    whole_rows = format.group_size is None and not static
    grid = Grid(problem, _tiling(problem, format, whole_rows, target), target)
    operands = {name: grid.operand(name) for name in specs}
    operands["data"] = _along_columns(operands["data"], tensors["data"].strides[-1])
    operands["scale"] = _along_columns(operands["scale"], tensors["scale"].strides[0 if tiled else -1])
    if "static_scale" in tensors:
        operands["static_scale"] = Operand("static_scale", (), (), (), ())
    if "expert_ids" in tensors:
        operands["expert_ids"] = _along_columns(operands["expert_ids"], smooth.strides[0], UNIT)

    code = CODES[format.code]
    least = 0.0 if format.scale_dtype == POWER_OF_TWO else torch.finfo(tensors["scale"].dtype).tiny
    experts = smooth.shape[0] if "expert_ids" in tensors else None
    limits = Limits(format.qmax, least, format.amax_limit, format.static_value, experts)
    rounded = format.scale_dtype not in ("float32", POWER_OF_TWO)
    saturates = static or rounded or format.amax_limit is not None or format.qmax != code.largest
    codec = Codec(
        format.code,
        *code[1:],
        format.code in target.fp8,
        saturates,
        format.group_size or 0,
        format.scale_dtype,
        format.scale_layout,
    )
    return rows.forward_launches(
        grid, operands, (limits, codec), normalize=format.normalize, peaks=whole_rows
    )


def _tiling(problem: RowProblem, format: Format, whole_rows: bool, target: Target) -> Tiling:
    tiling = forward_tiling(problem, target)
    # A program that loops over its row would write codes before it knew their scale.
    if tiling.shape.columns < problem.width and (whole_rows or not format.normalize):
        tiling = split_tiling(problem, target)
    shape, size = tiling.shape, format.group_size or 1
    if shape.block >= size:
        return tiling
    threads = max(shape.threads, size // problem.vector)
    # A group lies within one block.
    chunks = ceil_div(shape.columns if shape.columns < problem.width else problem.width, size)
    shape = Shape(threads * problem.vector // size, size, chunks, threads)
    return dataclasses.replace(
        tiling, shape=shape, segment_width=ceil_div(tiling.segment_width, shape.columns) * shape.columns
    )


def _along_columns(operand: Operand, stride: int, unit: int = 1) -> Operand:
    return operand._replace(column_strides=(stride,), COLUMN_UNITS=(math.gcd(stride, unit),))
