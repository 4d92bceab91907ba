"""Turns a row norm and a target into launches and buffers. Nothing here touches a device."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from wavenorm._kernels.arguments import Axes, BackwardTensors, ForwardTensors, Operand, Space, Steps, Tile
from wavenorm._layout import Spec, dense
from wavenorm._plan import Buffers, Launch, Plan, dtype_name
from wavenorm._rows import tiles
from wavenorm._rows.buffers import backward_outputs, forward_outputs, parameter_copies
from wavenorm._rows.norm import Request, RowNorm
from wavenorm._rows.problem import PARAMETER_GRADIENTS, STATISTICS, Axis, RowProblem, describe
from wavenorm._rows.tiles import Tiling, ceil_div, pow2
from wavenorm._target import Target

# Half of int32's range, since masked lanes and prefetches index past the end.
_SHORT_OFFSETS = 2**30
# The longest vector: eight 16-bit values.
_UNIT = 8


def plan_forward(norm: RowNorm, inputs: Mapping[str, Spec], statistics: bool, target: Target) -> Plan:
    """Plan the forward pass, which stores `mean` and `rstd` if `statistics` is set."""
    outputs = forward_outputs(norm, inputs, statistics)
    if inputs["input"].numel == 0:
        return Plan(target.name, _buffers=Buffers(inputs, outputs))
    copies = parameter_copies(norm, inputs)
    # Partial moments follow the statistics' layout, whether or not those are stored.
    problem = describe(norm, {**inputs, **copies, **forward_outputs(norm, inputs, True)})
    grid = _Grid(problem, tiles.forward_tiling(problem, target))
    operands = {name: grid.operand(name) for name in (*inputs, *outputs)}
    scratch = {}

    def launch(operands: Mapping[str, Operand], **mode: Any) -> Launch:
        arguments = (norm.eps, norm.weight_offset or None)
        return grid.launch("row_forward", ForwardTensors(**operands), grid.row_tiles, arguments, **mode)

    if grid.segments == 1:
        launches = [launch(operands)]
    else:
        measuring = _without(operands, "weight", "bias", "output", *STATISTICS)
        applying = dict(operands)
        if "sum" in operands:
            applying = {**_without(operands, "input_bias", "residual", "sum"), "input": operands["sum"]}
        for name in ("partial_mean", "partial_squares") if norm.centred else ("partial_squares",):
            scratch[name] = _floats(problem, problem.tensors["rstd"].numel * grid.segments)
            measuring[name] = grid.operand("rstd", name, spacing=grid.segments, segment=1)
            applying[name] = grid.operand("rstd", name, spacing=grid.segments)
        launches = [
            launch(measuring, apply=False),
            launch(applying, measure=False, segment_slots=pow2(grid.segments)),
        ]
    return _finish(target, launches, Buffers(inputs, outputs, scratch, copies))


def plan_backward(norm: RowNorm, inputs: Mapping[str, Spec], request: Request, target: Target) -> Plan:
    """Plan the backward pass."""
    outputs = backward_outputs(norm, inputs, request)
    if inputs["input"].numel == 0:
        return Plan(target.name, _buffers=Buffers(inputs, outputs))
    # The bias matters only as part of the activation's argument.
    read = dict(inputs) if norm.activation else _without(inputs, "bias")
    if request.from_sum:
        read = _without(read, "input_bias")
    copies = parameter_copies(norm, read)
    problem = describe(norm, {**read, **copies, **outputs})
    tiling = tiles.backward_tiling(problem, target)
    summed = [name for name in PARAMETER_GRADIENTS if name in outputs]
    grid = _Grid(problem, tiling)
    lanes = _backward_lanes(grid, len(summed), target)
    if lanes < grid.phases:
        grid = _Grid(problem, tiling._replace(peel=False))
    lanes -= lanes % grid.phases

    operands = {name: grid.operand(name) for name in problem.tensors}
    scratch: dict[str, Spec] = {}
    launches = []

    def launch(operands: Mapping[str, Operand], **mode: Any) -> Launch:
        arguments = (lanes, norm.weight_offset or None)
        return grid.launch("row_backward", BackwardTensors(**operands), lanes, arguments, **mode)

    totals = {}
    for name in summed:
        operand, repeats = grid.partial_gradient(name)
        if lanes * repeats > 1:
            operands[name] = operand
            scratch[operand.pointer] = _floats(problem, lanes * repeats * outputs[name].numel)
            totals[name] = (repeats, outputs[name].numel)

    if grid.segments == 1:
        launches.append(launch(operands))
    else:
        measuring = _without(operands, "grad_sum", *outputs)
        count = problem.tensors["rstd"].numel
        sums = ("drift", "stretch") if norm.centred else ("stretch",)
        for name in sums:
            scratch[name] = _floats(problem, count)
            scratch[_partial(name)] = _floats(problem, grid.segments * count)
            measuring[name] = grid.operand("rstd", _partial(name), segment=count)
            operands[name] = grid.operand("rstd", name)
        launches += [
            launch(measuring, apply=False),
            _sum_launch(dict.fromkeys(sums, (1, count)), grid.segments, target),
            launch(operands, measure=False),
        ]
    if totals:
        launches.append(_sum_launch(totals, lanes, target))
    return _finish(target, launches, Buffers(inputs, outputs, scratch, copies))


class _Grid:
    """A problem cut into tiles: the operands and launches of the row kernels."""

    def __init__(self, problem: RowProblem, tiling: Tiling) -> None:
        self.problem = problem
        self.tiling = tiling
        self.segments = ceil_div(problem.width, tiling.segment_width)
        self.phases = problem.vector // math.gcd(problem.vector, problem.width) if tiling.peel else 1
        self.row_tiles = ceil_div(problem.row_count, tiling.rows * self.phases) * self.phases

    def operand(self, like: str, name: str | None = None, *, spacing: int = 1, segment: int = 0) -> Operand:
        """Address a tensor of the problem, or a scratch tensor `name` that follows its layout."""
        parts = [axis.strides[like] * spacing for axis in self.problem.parts]
        return self._operand(like, name or like, (segment, *parts, 0), spacing)

    def partial_gradient(self, name: str) -> tuple[Operand, int]:
        """Address a (lanes, repeats, size) array, whose repeats are the parts that share a parameter."""
        size = self.problem.tensors[name].numel
        repeats, parts = 1, []
        for axis in self.problem.parts:
            parts.append(axis.strides[name] or repeats * size)
            repeats *= 1 if axis.strides[name] else axis.size
        return self._operand(name, _partial(name), (0, *parts, repeats * size), 1), repeats

    def _operand(self, like: str, name: str, program: tuple[int, ...], spacing: int) -> Operand:
        problem = self.problem
        rows = tuple(axis.strides[like] * spacing for axis in problem.rows)
        columns = tuple(axis.strides[like] for axis in problem.columns)
        if like in STATISTICS:
            # No hints: they would compile a kernel for each alignment of the row count.
            units = (*(min(stride, 1) for stride in program), *(1 for _ in rows))
            return Operand(name, program + rows, columns, units, (0,) * len(columns))
        program_units = tuple(_unit(stride) if stride else 0 for stride in program)
        return Operand(name, program + rows, columns, program_units + _units(rows), _units(columns))

    def launch(
        self, kernel: str, operands: tuple[Any, ...], lanes: int, arguments: tuple[Any, ...], **mode: Any
    ) -> Launch:
        """Launch a row kernel with `lanes` programs for each segment of each part."""
        problem, tiling, norm = self.problem, self.tiling, self.problem.norm
        held = tiling.chunks * tiling.block
        space = Space(
            programs=Axes((self.segments, *(axis.size for axis in problem.parts), 1), 1),
            rows=_axes(problem.rows, problem.strided),
            columns=_axes(problem.columns, not problem.strided),
            width=problem.width,
            segment_width=tiling.segment_width,
        )
        steps = Steps(
            norm.centred, dtype_name(norm.sum_dtype), dtype_name(norm.rounding or torch.float32), norm.activation or ""
        )
        # The fewest columns that a tile may find, where peeling takes some off both ends.
        fewest = (problem.width - 1) % held + 1 if self.phases == 1 else problem.width - 2 * (problem.vector - 1)
        tile = Tile(
            tiling.rows,
            tiling.block,
            tiling.chunks,
            whole_chunks=max(fewest, 0) // tiling.block,
            axis=0 if problem.strided else 1,
            stages=tiling.stages,
            looped=self.phases == 1 and min(tiling.segment_width, problem.width) > held,
            phases=self.phases,
            vector=problem.vector,
            long_offsets=max(max(spec.extent, spec.numel) for spec in problem.tensors.values()) >= _SHORT_OFFSETS,
            knob=tiling.knob,
            **mode,
        )
        programs = self.segments * problem.part_count * lanes
        arguments = (space, problem.row_count, *arguments, steps, tile)
        return Launch(kernel, (programs,), tiling.warps, (tiling.rows, held), operands, arguments)


def _backward_lanes(grid: _Grid, summed: int, target: Target) -> int:
    """Return how many programs share the rows of one part and segment."""
    problem = grid.problem
    resident = int(target.compute_units * grid.tiling.programs_per_unit)
    lanes = min(resident // (grid.segments * problem.part_count), grid.row_tiles)
    if summed:
        # Each lane stores a float32 row for each parameter. Keep those to half the input's bytes.
        lanes = min(lanes, problem.row_count * problem.tensors["input"].dtype.itemsize // (2 * 4 * summed))
    return max(lanes, 1)


def _sum_launch(shapes: Mapping[str, tuple[int, int]], splits: int, target: Target) -> Launch:
    """Sum each name's (splits, repeats, size) partials into the tensor of that name."""
    depth = splits * max(repeats for repeats, _ in shapes.values())
    size = max(size for _, size in shapes.values())
    rows, block, warps = tiles.sum_tiling(depth, size)
    operands = tuple(Operand(pointer, (0,), (0,), (0,), (0,)) for name in shapes for pointer in (_partial(name), name))
    arguments = (tuple(shapes.values()), splits, Tile(rows, block, 1))
    return Launch("sum_partials", (ceil_div(size, block), len(shapes)), warps, (rows, block), operands, arguments)


def _finish(target: Target, launches: Sequence[Launch], buffers: Buffers) -> Plan:
    for launch in launches:
        limit = target.max_programs(launch.num_warps)
        if launch.grid[0] > limit:
            return Plan(target.name, f"{launch.kernel} needs {launch.grid[0]:,} programs, and {target.name} takes {limit:,}")
    return Plan(target.name, None, tuple(launches), _buffers=buffers)


def _unit(number: int) -> int:
    return math.gcd(number, _UNIT)


def _units(strides: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(_unit, strides))


def _axes(axes: Sequence[Axis], fast: bool) -> Axes:
    return Axes((*(axis.size for axis in axes[:-1]), 1), _unit(axes[0].size) if fast else 1)


def _partial(name: str) -> str:
    return f"partial_{name}"


def _floats(problem: RowProblem, count: int) -> Spec:
    return dense((count,), torch.float32, problem.tensors["input"].device)


def _without(table: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in table.items() if name not in names}
