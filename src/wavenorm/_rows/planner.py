"""Turns a row norm and a target into launches and buffers. Nothing here touches a device."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from wavenorm._integers import pow2
from wavenorm._kernels.arguments import BackwardTensors, ForwardTensors, Operand
from wavenorm._layout import Spec
from wavenorm._planning import Sum, fill, finish, floats, partial, sum_launch, without
from wavenorm._rows.buffers import backward_outputs, forward_outputs, parameter_copies
from wavenorm._rows.grid import Grid
from wavenorm._rows.norm import Request, RowNorm
from wavenorm._rows.problem import PARAMETER_GRADIENTS, describe
from wavenorm._rows.tiles.backward import backward_tiling
from wavenorm._rows.tiles.forward import forward_tiling
from wavenorm._rows.tiles.tuned import tuned
from wavenorm._schedule import Buffers, Launch, Schedule
from wavenorm._target import Target

# One program loops over this many tiles in the time that a launch to sum partial gradients takes.
_SERIAL_TILES = 8


def plan_forward(
    norm: RowNorm,
    inputs: Mapping[str, Spec],
    statistics: bool,
    target: Target,
    keep_sum: bool = True,
    layouts: Mapping[str, Spec] | None = None,
) -> Schedule:
    """Plan the forward pass, which stores `mean` and `rstd` if `statistics` is set.

    An "output" or "sum" among the inputs is the caller's buffer for that result. `layouts` describes any
    outputs that are not to be laid out as usual.
    """
    given = tuple(name for name in ("output", "sum") if name in inputs)
    unwanted = given if keep_sum else (*given, "sum")
    outputs = without(forward_outputs(norm, inputs, statistics), *unwanted) | dict(layouts or {})
    if inputs["input"].numel == 0:
        return Schedule(target.name, Buffers(inputs, outputs))
    copies = parameter_copies(norm, inputs)
    # Partial moments follow the statistics' layout, whether or not those are stored.
    problem = describe(
        norm, {**inputs, **copies, **without(forward_outputs(norm, inputs, True), *unwanted), **outputs}
    )
    grid = Grid(problem, tuned(forward_tiling(problem, target), problem, target, backward=False), target)
    launches, scratch = forward_launches(grid, {name: grid.operand(name) for name in (*inputs, *outputs)})
    return finish(target, launches, Buffers(inputs, outputs, scratch, copies, given))


def forward_launches(
    grid: Grid,
    operands: Mapping[str, Operand],
    quantizing: tuple[Any, Any] = (None, None),
    *,
    normalize: bool = True,
    peaks: bool = False,
) -> tuple[list[Launch], dict[str, Spec]]:
    """Return the launches of a forward pass, and their scratch tensors.

    `quantizing` holds the kernel's limits and codec, and `peaks` says whether scales cover whole rows.
    """
    problem, norm = grid.problem, grid.problem.norm
    scratch: dict[str, Spec] = {}

    def launch(operands: Mapping[str, Operand], **mode: Any) -> Launch:
        arguments = (norm.eps, norm.weight_offset or None, *quantizing)
        return grid.launch("row_forward", ForwardTensors(**operands), grid.row_tiles, arguments, **mode)

    def partials(*names: str) -> tuple[dict[str, Operand], ...]:
        """Add a value for each segment of each row. Return operands that write it, and that read a row's."""
        scratch.update(
            dict.fromkeys(
                names, floats(problem.tensors["rstd"].numel * grid.segments, problem.tensors["input"])
            )
        )
        return tuple(
            {name: grid.operand("rstd", name, spacing=grid.segments, segment=step) for name in names}
            for step in (1, 0)
        )

    if grid.segments == 1:
        return [launch(operands, measure=normalize)], scratch
    launches, applying, slots = [], dict(operands), pow2(grid.segments)
    if normalize:
        writing, reading = partials(*["partial_mean"] * norm.centred, "partial_squares")
        measuring = {
            name: operands[name]
            for name in ("input", "input_bias", "residual", "gate", "sum")
            if name in operands
        }
        launches.append(launch(measuring | writing, apply=False))
        if "sum" in operands:
            applying = {**without(operands, "input_bias", "residual", "sum"), "input": operands["sum"]}
        applying |= reading
    if peaks:
        writing, reading = partials("partial_peak")
        launches.append(
            launch(without(applying, "output", "data", "scale") | writing, measure=False, segment_slots=slots)
        )
        applying |= reading
    return [*launches, launch(applying, measure=False, segment_slots=slots)], scratch


def plan_backward(
    norm: RowNorm,
    inputs: Mapping[str, Spec],
    request: Request,
    target: Target,
    layouts: Mapping[str, Spec] | None = None,
) -> Schedule:
    """Plan the backward pass."""
    outputs = backward_outputs(norm, inputs, request) | dict(layouts or {})
    if inputs["input"].numel == 0 or not outputs:
        return Schedule(target.name, Buffers(inputs, outputs))
    # Shifts matter only as part of a value that backward repeats.
    read = (
        dict(inputs) if request.bends or "grad_mod_scale" in outputs else without(inputs, "bias", "mod_shift")
    )
    if request.from_sum:
        read = without(read, "input_bias")
    copies = parameter_copies(norm, read)
    problem = describe(norm, {**read, **copies, **outputs})
    grid = Grid(problem, tuned(backward_tiling(problem, target), problem, target, backward=True), target)
    launches, scratch = _backward_launches(grid, list(outputs), target)
    return finish(target, launches, Buffers(inputs, outputs, scratch, copies))


def _backward_launches(
    grid: Grid, gradients: Sequence[str], target: Target
) -> tuple[list[Launch], dict[str, Spec]]:
    """Return the launches that compute these gradients, and their scratch tensors."""
    problem = grid.problem
    summed = [name for name in PARAMETER_GRADIENTS if name in gradients]
    lanes = _backward_lanes(grid, len(summed), target)
    operands = {name: grid.operand(name) for name in problem.tensors}
    scratch: dict[str, Spec] = {}
    sums: dict[str, Sum] = {}
    for name in summed:
        operand, repeats = grid.partial_gradient(name, partial(name))
        if lanes * repeats > 1:
            operands[name] = operand
            sums[name] = Sum(problem.tensors[name].numel, per_lane=repeats)

    def launch(operands: Mapping[str, Operand], **mode: Any) -> list[Launch]:
        """Launch the kernel, and then sum whatever it leaves in parts."""
        arguments = (lanes, problem.norm.weight_offset or None)
        first = grid.launch("row_backward", BackwardTensors(**operands), lanes, arguments, **mode)
        # Programs that start early crowd onto the free compute units, and these stay to the end.
        first = dataclasses.replace(first, _early=False)
        left = {name: sums[name] for name, operand in operands.items() if operand.pointer == partial(name)}
        for name, parts in left.items():
            scratch[partial(name)] = floats(parts.values(lanes), problem.tensors["input"])
        return [first, sum_launch(left, lanes, target)] if left else [first]

    # Only the gradients of the sum's terms, and of a gate on it, need sums over whole rows.
    needing = ("grad_input", "grad_residual", "grad_input_bias", *["grad_gate"] * problem.norm.gate_first)
    terms = [name for name in gradients if name in needing]
    measuring = without(operands, "grad_sum", *terms)
    if not terms:
        return launch(measuring, apply=False), scratch
    if grid.segments == 1:
        return launch(operands), scratch

    applying = without(operands, *(name for name in gradients if name not in terms))
    count = problem.tensors["rstd"].numel
    for name in ("drift", "stretch") if problem.norm.centred else ("stretch",):
        scratch[name] = floats(count, problem.tensors["input"])
        sums[name] = Sum(count, fixed=grid.segments)
        measuring[name] = grid.operand("rstd", partial(name), segment=count)
        applying[name] = grid.operand("rstd", name)
    return launch(measuring, apply=False) + launch(applying, measure=False), scratch


def _backward_lanes(grid: Grid, summed: int, target: Target) -> int:
    """Return how many programs share the rows of one part and segment."""
    problem, phases = grid.problem, grid.tiling.phases
    resident = target.compute_units * grid.tiling.programs_per_unit
    lanes = min(fill(resident, grid.segments * problem.part_count), grid.row_tiles)
    if summed and grid.row_tiles <= _SERIAL_TILES:
        lanes = 1
    elif summed:
        # Each lane stores a float32 row for each parameter. Keep those to half the input's bytes.
        lanes = min(lanes, problem.row_count * problem.tensors["input"].dtype.itemsize // (2 * 4 * summed))
    # A lane's tiles lie `lanes` apart, and must all have one phase.
    return max(lanes - lanes % phases, phases)
