"""Turns a row norm's forward pass into launches and buffers. Nothing here touches a device."""

from collections.abc import Mapping
from typing import Any

import torch

from wavenorm._core.integers import pow2
from wavenorm._core.layout import Metas, TensorMeta, dense, only, without
from wavenorm._core.planning import SLOTS, TileShape, finish, floats, team_slots
from wavenorm._core.schedule import Buffers, Launch, Schedule, redirected
from wavenorm._core.target import MAX_BLOCK_THREADS, Target
from wavenorm._kernels.arguments import APPLY, REDUCE, SINGLE_PASS, TEAM, TWO_PASS, Regime, TensorRef
from wavenorm._rownorm.buffers import parameter_copies, statistic
from wavenorm._rownorm.glu import unpacked
from wavenorm._rownorm.grid import Grid
from wavenorm._rownorm.kernels.arguments import ForwardTensors
from wavenorm._rownorm.norm import RowNorm
from wavenorm._rownorm.operands import QUANTIZING, SUM_TERMS, before_statistics
from wavenorm._rownorm.problem import describe
from wavenorm._rownorm.quant import stage
from wavenorm._rownorm.tiles.shapes import Tiling
from wavenorm._rownorm.tiles.tuned import chosen

_BETWEEN, _TENSOR_AMAX = "unquantized", "tensor_amax"

_Planned = tuple[list[Launch], dict[str, TensorMeta]]


def plan_forward(norm: RowNorm, inputs: Metas, outputs: Metas, target: Target) -> Schedule:
    """Plan the forward pass."""
    seen = unpacked(norm, inputs)
    filled = {} if norm.format is None else stage.filled(norm.format, seen, outputs)
    if next(iter(outputs.values())).numel == 0:
        return Schedule(target.name, Buffers(inputs, outputs, filled=filled))
    copies = parameter_copies(norm, inputs)
    if norm.format is not None and (reason := stage.refusal(norm.format, seen["input"].shape[-1])):
        return Schedule(target.name, reason=reason)
    fused = norm.format is None or stage.follows_in_one_pass(norm, seen["input"].shape)
    launches, scratch = (_fused if fused else _then_quantized)(norm, {**seen, **copies, **outputs}, target)
    return finish(target, launches, Buffers(inputs, outputs, scratch, copies, filled=filled))


def _then_quantized(norm: RowNorm, tensors: Metas, target: Target) -> _Planned:
    """Quantize in a second pass, from a float32 result."""
    input, later = tensors["input"], only(tensors, *QUANTIZING, "output", "data", "scale")
    rank, between = len(input.shape), dense(input.shape, torch.float32, input.device)
    first, scratch = _fused(
        norm._replace(format=None), {**without(tensors, *later), "output": between}, target
    )
    last = RowNorm("none", rank - 1, rank, 0.0, torch.float32, norm.out_dtype, norm.memory_format)
    second, more = _fused(last._replace(format=norm.format), {"input": between, **later}, target)
    launches = [redirected(each, "output", _BETWEEN) for each in first]
    launches += [redirected(each, "input", _BETWEEN) for each in second]
    return launches, {**scratch, **more, _BETWEEN: between}


def _fused(norm: RowNorm, tensors: Metas, target: Target) -> _Planned:
    seen = tensors
    if norm.format is not None:
        norm, seen = stage.as_rows(norm, tensors)
    # Partial results follow the statistics' layout, whether or not those are stored.
    problem = describe(norm, {**seen, "rstd": seen.get("rstd") or statistic(norm, seen["input"])})
    grid = Grid(problem, chosen(problem, target, backward=False), target)
    refs = grid.refs(tensors)
    arguments = {"eps": norm.eps, "limits": None, "FORMAT": None}
    if norm.format is not None:
        refs |= stage.along_columns(norm.format, refs, tensors)
        arguments |= stage.arguments(norm, tensors, target)
    return _launches(grid, refs, arguments)


def _launches(grid: Grid, refs: Mapping[str, TensorRef], arguments: Mapping[str, Any]) -> _Planned:
    problem, norm = grid.problem, grid.problem.norm
    scratch: dict[str, TensorMeta] = {}

    def launch(regime: Regime, refs: Mapping[str, TensorRef]) -> Launch:
        slots = 1 if regime.reduces else pow2(grid.segments)
        return grid.launch("forward", regime, ForwardTensors(**refs), grid.row_tiles, arguments, slots)

    def partials(*names: str) -> tuple[dict[str, TensorRef], ...]:
        """Add a value for each segment of each row. Return references to write it and to read a row's."""
        rstd = problem.tensors["rstd"]
        scratch.update(dict.fromkeys(names, floats(rstd.numel * grid.segments, rstd)))
        return tuple(
            {name: grid.ref("rstd", name, spacing=grid.segments, segment=step) for name in names}
            for step in (1, 0)
        )

    if grid.tiling.team:
        whole = launch(TEAM, {**refs, "slots": SLOTS})
        slots, clear = team_slots(whole.grid[0], problem.tensors["input"], grid.target)
        return [clear, whole], {"slots": slots}

    whole_tensor = norm.format is not None and norm.format.scale_layout == "tensor"
    launches, applying = [], dict(refs)
    regime = APPLY if norm.kind == "none" or grid.segments > 1 else TWO_PASS if grid.looped else SINGLE_PASS
    if norm.kind != "none" and grid.segments > 1:
        writing, reading = partials(*["partial_mean"] * norm.centred, "partial_squares")
        launches.append(launch(REDUCE, only(refs, *before_statistics(norm), "sum") | writing))
        applying = _from_sum(refs) | reading
    if whole_tensor or (problem.needs_row_amax and grid.segments > 1):
        writing, reading = partials("partial_amax")
        launches.append(launch(_amax(regime), without(applying, "output", "data", "scale") | writing))
        applying = _from_sum(applying) | reading
    if whole_tensor:
        launches.append(_largest(scratch["partial_amax"], grid, arguments))
        scratch[_TENSOR_AMAX] = floats(1, scratch["partial_amax"])
        applying["partial_amax"] = grid.ref("rstd", _TENSOR_AMAX, spacing=0)
    return [*launches, launch(regime, applying)], scratch


def _amax(regime: Regime) -> Regime:
    """Return the regime that computes the same values, but stores only their largest magnitudes."""
    return regime._replace(name="amax")


def _from_sum(refs: Mapping[str, TensorRef]) -> dict[str, TensorRef]:
    """Return the tensors of a launch that follows one which stored the sum, if there is one."""
    return {**without(refs, *SUM_TERMS, "sum"), "input": refs["sum"]} if "sum" in refs else dict(refs)


def _largest(partials: TensorMeta, grid: Grid, arguments: Mapping[str, Any]) -> Launch:
    """Take the amax of all partial ones, as one row. The tile is fixed, so that batch sizes share code."""
    row = dense((1, partials.numel), torch.float32, partials.device)
    norm = RowNorm("none", 1, 2, 0.0, torch.float32, torch.float32, torch.contiguous_format)
    problem = describe(
        norm._replace(format=grid.problem.norm.format), {"input": row, "rstd": statistic(norm, row)}
    )
    shape = TileShape(1, 8 * MAX_BLOCK_THREADS, 1, MAX_BLOCK_THREADS)
    whole = Grid(problem, Tiling(shape, row.numel), grid.target)
    refs = ForwardTensors(
        input=whole.ref("input", "partial_amax"), partial_amax=whole.ref("rstd", _TENSOR_AMAX)
    )
    return whole.launch("forward", _amax(APPLY), refs, 1, arguments)
