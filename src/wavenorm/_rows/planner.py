"""Turns a row norm and a target into launches and buffers. Nothing here touches a device."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from wavenorm._kernels.arguments import BackwardTensors, ForwardTensors, Operand, Partials
from wavenorm._layout import Spec, dense
from wavenorm._plan import Buffers, Launch, Plan
from wavenorm._rows.buffers import backward_outputs, forward_outputs, parameter_copies
from wavenorm._rows.grid import Grid
from wavenorm._rows.norm import Request, RowNorm
from wavenorm._rows.problem import PARAMETER_GRADIENTS, STATISTICS, RowProblem, describe
from wavenorm._rows.tiles.backward import backward_tiling
from wavenorm._rows.tiles.forward import forward_tiling
from wavenorm._rows.tiles.shapes import ceil_div, pow2, sum_shape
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
    grid = Grid(problem, forward_tiling(problem, target), target)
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
    grid = Grid(problem, backward_tiling(problem, target), target)
    launches, scratch = _backward_launches(grid, list(outputs), target)
    return _finish(target, launches, Buffers(inputs, outputs, scratch, copies))


class _Sum(NamedTuple):
    """`lanes * per_lane + fixed` partial results of `size` values each."""

    size: int
    per_lane: int = 0
    fixed: int = 0


def _backward_launches(
    grid: Grid, gradients: Sequence[str], target: Target
) -> tuple[list[Launch], dict[str, Spec]]:
    """Return the launches that compute these gradients, and their scratch tensors."""
    problem = grid.problem
    summed = [name for name in PARAMETER_GRADIENTS if name in gradients]
    lanes = _backward_lanes(grid, len(summed), target)
    operands = {name: grid.operand(name) for name in problem.tensors}
    scratch: dict[str, Spec] = {}
    sums: dict[str, _Sum] = {}
    for name in summed:
        operand, repeats = grid.partial_gradient(name, _partial(name))
        if lanes * repeats > 1:
            operands[name] = operand
            sums[name] = _Sum(problem.tensors[name].numel, per_lane=repeats)

    def launch(operands: Mapping[str, Operand], **mode: Any) -> list[Launch]:
        """Launch the kernel, and then sum whatever it leaves in parts."""
        arguments = (lanes, problem.norm.weight_offset or None)
        first = grid.launch("row_backward", BackwardTensors(**operands), lanes, arguments, **mode)
        left = {name: sums[name] for name, operand in operands.items() if operand.pointer == _partial(name)}
        for name, (size, per_lane, fixed) in left.items():
            scratch[_partial(name)] = _floats(problem, (lanes * per_lane + fixed) * size)
        return [first, _sum_launch(left, lanes, target)] if left else [first]

    # Only the gradients of the sum's terms need sums over whole rows.
    terms = [name for name in gradients if name not in ("grad_weight", "grad_bias")]
    measuring = _without(operands, "grad_sum", *terms)
    if not terms:
        return launch(measuring, apply=False), scratch
    if grid.segments == 1:
        return launch(operands), scratch

    applying = _without(operands, "grad_weight", "grad_bias")
    count = problem.tensors["rstd"].numel
    for name in ("drift", "stretch") if problem.norm.centred else ("stretch",):
        scratch[name] = _floats(problem, count)
        sums[name] = _Sum(count, fixed=grid.segments)
        measuring[name] = grid.operand("rstd", _partial(name), segment=count)
        applying[name] = grid.operand("rstd", name)
    return launch(measuring, apply=False) + launch(applying, measure=False), scratch


def _backward_lanes(grid: Grid, summed: int, target: Target) -> int:
    """Return how many programs share the rows of one part and segment."""
    problem, phases = grid.problem, grid.tiling.phases
    resident = target.compute_units * grid.tiling.programs_per_unit
    pieces = grid.segments * problem.part_count
    # Take the fewest rounds of programs that keep nine tenths of the chip busy.
    rounds = next((n for n in (1, 2, 3) if n * resident % pieces <= n * resident / 10), 4)
    lanes = min(rounds * resident // pieces, grid.row_tiles)
    if summed and grid.row_tiles <= _SERIAL_TILES:
        lanes = 1
    elif summed:
        # Each lane stores a float32 row for each parameter. Keep those to half the input's bytes.
        lanes = min(lanes, problem.row_count * problem.tensors["input"].dtype.itemsize // (2 * 4 * summed))
    # A lane's tiles lie `lanes` apart, and must all have one phase.
    return max(lanes - lanes % phases, phases)


def _sum_launch(sums: Mapping[str, _Sum], lanes: int, target: Target) -> Launch:
    """Sum each name's partial results into the tensor of that name."""
    operands, arrays, programs = [], [], 0
    for name, (size, per_lane, fixed) in sums.items():
        shape = sum_shape(lanes * per_lane + fixed, target)
        unit = 1 if size % 4 else 4
        operands += [Operand(pointer, (size,), (1,), (unit,), (1,)) for pointer in (_partial(name), name)]
        arrays.append(Partials(per_lane, fixed, shape.rows, shape.block))
        programs = max(programs, ceil_div(size, shape.block))
    grid, warps = (programs, len(sums)), shape.threads // target.wave
    # Without a limit, NVIDIA's assembler may spill to reach an occupancy that this small grid never uses.
    options = (("maxnreg", 128),) if target.backend == "cuda" else ()
    return Launch("sum_partials", grid, warps, shape[:2], tuple(operands), (tuple(arrays), lanes), options)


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
