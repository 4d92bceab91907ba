"""Turns a row norm and a target into launches and buffers. Nothing here touches a device."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from wavenorm._kernels.arguments import BackwardTensors, ForwardTensors, Operand, Tile
from wavenorm._layout import Spec, dense
from wavenorm._plan import Buffers, Launch, Plan
from wavenorm._rows import tiles
from wavenorm._rows.buffers import backward_outputs, forward_outputs, parameter_copies
from wavenorm._rows.grid import Grid
from wavenorm._rows.norm import Request, RowNorm
from wavenorm._rows.problem import PARAMETER_GRADIENTS, STATISTICS, RowProblem, describe
from wavenorm._rows.tiles import ceil_div, pow2
from wavenorm._target import Target

# One program loops over this many tiles in the time that a launch to sum partial gradients takes.
_SERIAL_TILES = 8


def plan_forward(norm: RowNorm, inputs: Mapping[str, Spec], statistics: bool, target: Target) -> Plan:
    """Plan the forward pass, which stores `mean` and `rstd` if `statistics` is set."""
    outputs = forward_outputs(norm, inputs, statistics)
    if inputs["input"].numel == 0:
        return Plan(target.name, _buffers=Buffers(inputs, outputs))
    copies = parameter_copies(norm, inputs)
    # Partial moments follow the statistics' layout, whether or not those are stored.
    problem = describe(norm, {**inputs, **copies, **forward_outputs(norm, inputs, True)})
    grid = Grid(problem, tiles.forward_tiling(problem, target), target)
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
    summed = [name for name in PARAMETER_GRADIENTS if name in outputs]
    grid = Grid(problem, tiles.backward_tiling(problem, target), target)
    lanes = _backward_lanes(grid, len(summed), target)

    operands = {name: grid.operand(name) for name in problem.tensors}
    scratch: dict[str, Spec] = {}
    launches = []

    def launch(operands: Mapping[str, Operand], **mode: Any) -> Launch:
        arguments = (lanes, norm.weight_offset or None)
        return grid.launch("row_backward", BackwardTensors(**operands), lanes, arguments, **mode)

    totals = {}
    for name in summed:
        operand, repeats = grid.partial_gradient(name, _partial(name))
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


def _backward_lanes(grid: Grid, summed: int, target: Target) -> int:
    """Return how many programs share the rows of one part and segment."""
    problem, phases = grid.problem, grid.tiling.phases
    resident = target.compute_units * grid.tiling.programs_per_unit
    lanes = min(resident // (grid.segments * problem.part_count), grid.row_tiles)
    if summed and grid.row_tiles <= _SERIAL_TILES:
        lanes = 1
    elif summed:
        # Each lane stores a float32 row for each parameter. Keep those to half the input's bytes.
        lanes = min(lanes, problem.row_count * problem.tensors["input"].dtype.itemsize // (2 * 4 * summed))
    # A lane's tiles lie `lanes` apart, and must all have one phase.
    return max(lanes - lanes % phases, phases)


def _sum_launch(shapes: Mapping[str, tuple[int, int]], splits: int, target: Target) -> Launch:
    """Sum each name's (splits, repeats, size) partials into the tensor of that name."""
    depth = splits * max(repeats for repeats, _ in shapes.values())
    size = max(size for _, size in shapes.values())
    rows, block, _, threads = tiles.sum_shape(depth, target)
    operands = tuple(
        Operand(pointer, (size,), (1,), (1 if size % 4 else 4,), (1,))
        for name, (_, size) in shapes.items()
        for pointer in (_partial(name), name)
    )
    arguments = (tuple(repeats for repeats, _ in shapes.values()), splits, Tile(rows, block, 1))
    return Launch(
        "sum_partials",
        (ceil_div(size, block), len(shapes)),
        threads // target.wave,
        (rows, block),
        operands,
        arguments,
    )


def _finish(target: Target, launches: Sequence[Launch], buffers: Buffers) -> Plan:
    for launch in launches:
        limit = target.max_programs(launch.num_warps)
        if launch.grid[0] > limit:
            return Plan(
                target.name,
                f"{launch.kernel} needs {launch.grid[0]:,} programs, and {target.name} takes {limit:,}",
            )
    return Plan(target.name, None, tuple(launches), _buffers=buffers)


def _partial(name: str) -> str:
    return f"partial_{name}"


def _floats(problem: RowProblem, count: int) -> Spec:
    return dense((count,), torch.float32, problem.tensors["input"].device)


def _without(table: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in table.items() if name not in names}
