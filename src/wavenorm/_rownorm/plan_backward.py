"""Turns a row norm's backward pass into launches and buffers. Nothing here touches a device."""

import dataclasses
from collections.abc import Collection, Mapping

from wavenorm._core.layout import Metas, TensorMeta, only, without
from wavenorm._core.operands import Shape, Stage, gradients, named
from wavenorm._core.planning import (
    SLOTS,
    Sum,
    fill,
    finish,
    floats,
    partial,
    sum_launch,
    team_slots,
)
from wavenorm._core.schedule import Buffers, Launch, Schedule, redirected, with_arguments
from wavenorm._core.target import Target
from wavenorm._kernels.arguments import APPLY, REDUCE, SINGLE_PASS, TEAM, Regime, TensorRef
from wavenorm._rownorm.buffers import parameter_copies
from wavenorm._rownorm.glu import unpacked
from wavenorm._rownorm.grid import Grid
from wavenorm._rownorm.kernels.arguments import BackwardTensors
from wavenorm._rownorm.norm import RowNorm
from wavenorm._rownorm.operands import (
    OPERANDS,
    PARAMETERS,
    SUM_TERMS,
    has_epilogue,
    recomputed,
)
from wavenorm._rownorm.problem import describe
from wavenorm._rownorm.tiles.tuned import chosen

# One program loops over this many tiles in the time that a launch to sum partial gradients takes.
_SERIAL_TILES = 8
# The least ratio of a pass's traffic to that of its partial gradients, where programs are many.
_TRAFFIC_PER_PARTIAL = 10
_AFFINE = named(OPERANDS, Stage.AFFINE)
_SHIFTS = [name for name in _AFFINE if OPERANDS[name].adds]
_LATER_FACTORS = [name for name in _AFFINE[_AFFINE.index(_SHIFTS[0]) :] if name not in _SHIFTS]


def plan_backward(norm: RowNorm, inputs: Metas, outputs: Metas, target: Target) -> Schedule:
    """Plan the backward pass."""
    if inputs["grad_output"].numel == 0 or not outputs:
        return Schedule(target.name, Buffers(inputs, outputs))
    read = recomputed(inputs)
    # Shifts matter only as part of a value that backward repeats.
    if not has_epilogue(norm, read) and outputs.keys().isdisjoint(gradients(_LATER_FACTORS)):
        read = without(read, *_SHIFTS)
    read = {**read, **only(inputs, "seed", "input_scale")}
    if "grad_input_scale" in outputs:
        read |= {"addend": inputs["input"], **only(inputs, "input_bias")}
    copies = parameter_copies(norm, read)
    problem = describe(norm, unpacked(norm, {**read, **copies, **outputs}))
    tiling = chosen(problem, target, backward=True)
    launches, scratch = _launches(Grid(problem, tiling, target, summed="sum" in inputs), outputs, target)
    stand_in = next(iter(only(inputs, "sum", "input", "grad_output")))
    launches = [redirected(redirected(each, "input", stand_in), "addend", "input") for each in launches]
    return finish(target, launches, Buffers(inputs, outputs, scratch, copies))


def _launches(
    grid: Grid, outputs: Collection[str], target: Target
) -> tuple[list[Launch], dict[str, TensorMeta]]:
    """Return the launches that compute these gradients, and their scratch tensors."""
    problem, input = grid.problem, grid.problem.tensors["input"]
    summed = [name for name in gradients(PARAMETERS) if name in outputs and name not in problem.full_size]
    programs = _row_programs(grid, sum(problem.shapes[name] is not Shape.ROW for name in summed), target)
    refs = grid.refs(problem.tensors)
    scratch: dict[str, TensorMeta] = {}
    sums: dict[str, Sum] = {}
    for name in summed:
        ref, layers = grid.partial_gradient(name, partial(name))
        if layers.depth(programs) > 1:
            refs[name], sums[name] = ref, layers

    def launch(regime: Regime, refs: Mapping[str, TensorRef]) -> list[Launch]:
        """Launch the kernel, and then sum whatever it leaves in parts."""
        first = grid.launch("backward", regime, BackwardTensors(**refs), programs, {"row_programs": programs})
        # Programs that start early crowd onto the free compute units, and with a norm they stay to the end.
        # A team's fill every one.
        first = dataclasses.replace(first, _early=regime is TEAM or problem.norm.kind == "none")
        left = {name: sums[name] for name, ref in refs.items() if ref.pointer == partial(name)}
        scratch.update(
            {partial(name): floats(each.depth(programs) * each.size, input) for name, each in left.items()}
        )
        return [first, sum_launch(left, programs, target)] if left else [first]

    if problem.norm.kind == "none":
        return launch(APPLY, refs), scratch
    early = problem.early_gradients
    reducing = without(refs, "grad_sum", "addend", *early, *(SUM_TERMS[1:] if grid.summed else ()))
    if not early:
        return launch(REDUCE, reducing), scratch
    if grid.segments == 1:
        return launch(SINGLE_PASS, refs), scratch
    if grid.tiling.team:
        tiles = problem.part_count * problem.row_count * grid.segments
        scratch["slots"], clear = team_slots(tiles, input, target)
        return [clear, *launch(TEAM, {**refs, "slots": SLOTS})], scratch

    applying, rstd = without(refs, *(name for name in outputs if name not in early)), problem.tensors["rstd"]
    for name in ["sum_dy"] * problem.norm.centred + ["sum_dy_xhat"]:
        scratch[name], sums[name] = floats(rstd.numel, rstd), Sum(rstd.numel, fixed=grid.segments)
        reducing[name] = grid.ref("rstd", partial(name), segment=rstd.numel)
        applying[name] = grid.ref("rstd", name)
    reduce, *others = launch(REDUCE, reducing) + launch(APPLY, applying)
    if not (problem.norm.centred or problem.strided or "weight" in problem.tensors):
        # With one sum and no weight, Triton 3.6 and 3.7 load a pipelined tile in the sum's layout. Every
        # thread then holds all of it, which takes minutes to compile.
        reduce = with_arguments(reduce, TILE=reduce._arguments["TILE"]._replace(stages=1))
    return [reduce, *others], scratch


def _row_programs(grid: Grid, summed: int, target: Target) -> int:
    """Return how many programs share the rows of one part and segment."""
    problem, phases = grid.problem, grid.tiling.phases
    if problem.norm.kind == "none":
        return grid.row_tiles
    resident = target.compute_units * grid.tiling.programs_per_unit
    pieces = grid.segments * problem.part_count
    # A team that is only partly resident would wait at every row, so teams fill one round and no more.
    programs = min(resident // pieces if grid.tiling.team else fill(resident, pieces), grid.row_tiles)
    if summed and grid.row_tiles <= _SERIAL_TILES:
        programs = 1
    elif summed:
        # Each stores a float32 row for each parameter. Keep those to half the input's bytes.
        programs = min(
            programs, problem.row_count * problem.tensors["input"].dtype.itemsize // (2 * 4 * summed)
        )
    if summed and not target.async_copy:
        # Such a GPU runs many programs to hide latency. Their rows are written and then read, which may
        # take a tenth of the traffic, as long as no compute unit is left idle.
        traffic = problem.row_count * sum(problem.tensors[name].dtype.itemsize for name in problem.full_size)
        rounds = traffic * pieces // (_TRAFFIC_PER_PARTIAL * 2 * 4 * summed)
        chip = max(rounds // target.compute_units, 1) * target.compute_units
        programs = min(programs, fill(chip, pieces))
    # A program's tiles lie `programs` apart, and must all have one phase.
    return max(programs - programs % phases, phases)
