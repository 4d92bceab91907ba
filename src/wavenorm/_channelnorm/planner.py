"""Turns a channel norm and a target into launches and buffers. Nothing here touches a device."""

import dataclasses
from collections.abc import Mapping

import torch

from wavenorm._channelnorm.buffers import statistic
from wavenorm._channelnorm.grid import Grid, addressed, ref
from wavenorm._channelnorm.norm import ChannelNorm
from wavenorm._channelnorm.operands import COEFFICIENTS, FULL_SIZE, OPERANDS, PARAMETERS, RUNNING, STATE
from wavenorm._channelnorm.problem import ChannelProblem, describe
from wavenorm._channelnorm.tiles import (
    MAX_PARTIALS,
    Tiling,
    fold,
    split_tiling,
    team_tilings,
    team_wins,
    whole_tiling,
)
from wavenorm._channelnorm.tuned import tuned
from wavenorm._core.layout import Metas, TensorMeta, dense, only, without
from wavenorm._core.operands import Shape, Stage, gradients, named
from wavenorm._core.planning import SLOTS, Sum, finish, floats, partial, sum_launch, team_slots
from wavenorm._core.schedule import Buffers, Launch, Schedule
from wavenorm._core.target import Target
from wavenorm._kernels.arguments import APPLY, REDUCE, TEAM, TWO_PASS, TensorRef

# Backward on whole sets, when only the parameters need gradients.
_REDUCE_AND_MERGE = TWO_PASS._replace(name="reduce_and_merge", applies=False)
_MEANS = ("mean_dy", "mean_dy_xhat")


def plan_forward(norm: ChannelNorm, inputs: Metas, outputs: Metas, target: Target) -> Schedule:
    """Plan the forward pass."""
    if inputs["input"].numel == 0:
        return Schedule(target.name, Buffers(inputs, outputs))
    read = inputs if norm.use_running_stats or norm.momentum is not None else without(inputs, *STATE)
    merges = not norm.use_running_stats
    work = _Work(describe(norm, {**read, **outputs}), target, merges=merges, applies=merges)
    updated = work.move_running()
    if norm.use_running_stats:
        launches = [work.grid.tile_by_tile().stream(APPLY, work.refs)]
    elif work.grid.tiling.team:
        launches = work.in_teams()
    elif work.whole:
        launches = [work.grid.stream(TWO_PASS, work.refs)]
    else:
        work.add_intermediates(3, *(name for name in ("mean", "rstd") if name not in outputs))
        launches = [*_statistics(work), _apply(work)]
    return work.finish(launches, Buffers(inputs, outputs, work.scratch, updated=updated))


def plan_share(norm: ChannelNorm, inputs: Metas, outputs: Metas, target: Target) -> Schedule:
    """Plan only a rank's `share`: each channel's count, mean and centred squares."""
    if inputs["input"].numel == 0:
        return Schedule(target.name, Buffers(inputs, outputs))
    work = _Work(describe(norm, inputs), target, merges=False)
    work.add_intermediates(3)
    work.refs["share"] = addressed("share")
    return work.finish(_statistics(work), Buffers(inputs, outputs, work.scratch))


def plan_merge(norm: ChannelNorm, inputs: Metas, outputs: Metas, target: Target) -> Schedule:
    """Plan `mean`, `rstd`, the `total` count and the running statistics. The input is the ranks' shares."""
    shares = inputs["input"]
    ranks, channels, _ = shares.shape
    if ranks > MAX_PARTIALS:
        return Schedule(target.name, reason=f"one launch merges at most {MAX_PARTIALS:,} ranks")
    if channels == 0:
        return Schedule(target.name, Buffers(inputs, outputs))
    batch = dense((ranks, channels), torch.float32, shares.device)
    work = _Work(describe(norm, {**inputs, **outputs, "input": batch}), target, merges=False)
    updated = work.move_running()
    grid = dataclasses.replace(work.grid, tiling=Tiling(work.grid.tiling.shape, splits=ranks))
    merge = grid.merge({**without(work.refs, "input"), "partials": addressed("input")})
    # The kernel takes a channel's splits side by side.
    copies = {"input": dense(shares.shape, torch.float32, shares.device, (1, 0, 2))}
    return work.finish([merge], Buffers(inputs, outputs, copies=copies, updated=updated))


def plan_apply(norm: ChannelNorm, inputs: Metas, outputs: Metas, target: Target) -> Schedule:
    """Plan only the output, from a `mean` and an `rstd` that are among the inputs."""
    if inputs["input"].numel == 0:
        return Schedule(target.name, Buffers(inputs, outputs))
    work = _Work(describe(norm, {**inputs, **outputs}), target, merges=False)
    return work.finish([_apply(work)], Buffers(inputs, outputs))


def _apply(work: "_Work") -> Launch:
    return work.grid.tile_by_tile().stream(APPLY, only(work.refs, *FULL_SIZE, *PARAMETERS, "mean", "rstd"))


def _statistics(work: "_Work") -> list[Launch]:
    """What has a value for each channel does not enter the statistics until they are merged."""
    reduced = only(work.refs, *named(OPERANDS, Shape.FULL, Stage.SUM, Stage.PRE), "partials")
    merged = without(work.refs, *FULL_SIZE, *COEFFICIENTS)
    return [work.grid.stream(REDUCE, reduced, activation=False), work.grid.merge(merged)]


def plan_backward(norm: ChannelNorm, inputs: Metas, outputs: Metas, target: Target) -> Schedule:
    """Plan the backward pass."""
    if inputs["input"].numel == 0 or not outputs:
        return Schedule(target.name, Buffers(inputs, outputs))
    early = () if norm.use_running_stats else gradients(named(OPERANDS, Stage.SUM, Stage.PRE))
    applies, merged = not outputs.keys().isdisjoint(early), [*only(outputs, *gradients(COEFFICIENTS))]
    work = _Work(
        describe(norm, {**inputs, **outputs}), target, merges=applies or bool(merged), applies=applies
    )
    grid, refs = work.grid, work.refs
    for name in only(outputs, *gradients(PARAMETERS)):
        refs[name] = work.summed_over_samples(
            name, 1 if name in merged and not grid.tiling.team else grid.tiling.splits
        )

    if grid.tiling.team:
        launches = work.in_teams()
    elif work.whole:
        launches = [grid.stream(TWO_PASS if applies else _REDUCE_AND_MERGE, refs)]
    elif not (applies or merged):
        launches = [grid.stream(REDUCE, refs)]
    else:
        work.add_intermediates(2, *(_MEANS if applies else ()))
        launches = [
            grid.stream(REDUCE, without(refs, *merged, *early, *_MEANS)),
            grid.merge(only(refs, "partials", *COEFFICIENTS, *_MEANS, *merged)),
            *([_apply_backward(grid, without(refs, *merged, "partials"))] if applies else ()),
        ]
    return work.finish(launches, Buffers(inputs, outputs, work.scratch))


def plan_apply_backward(norm: ChannelNorm, inputs: Metas, outputs: Metas, target: Target) -> Schedule:
    """Plan only the input's gradient, from a `mean_dy` and a `mean_dy_xhat` that are among the inputs."""
    if inputs["input"].numel == 0:
        return Schedule(target.name, Buffers(inputs, outputs))
    work = _Work(describe(norm, {**inputs, **outputs}), target, merges=False)
    return work.finish([_apply_backward(work.grid, work.refs)], Buffers(inputs, outputs))


def _apply_backward(grid: Grid, refs: Mapping[str, TensorRef]) -> Launch:
    if reused := grid.problem.stores_grad_z:
        refs = {**without(refs, "output"), "grad_output": refs["grad_post_residual"]}
    refs = without(refs, "grad_post_residual")
    # A loop pays where a thread has many channels' coefficients to load, or programs store partial sums.
    if not (grid.problem.interleaved or "grad_input_bias" in refs):
        grid = grid.tile_by_tile()
    return grid.stream(APPLY, refs, activation=not reused)


class _Work:
    """A pass's grid, and the references, scratch tensors and final sums that it gathers."""

    def __init__(self, problem: ChannelProblem, target: Target, merges: bool, applies: bool = False) -> None:
        """The flags say whether one launch may merge what it reduces, and whether it then applies that."""
        tiling, unfolded = whole_tiling(problem, target) if merges else None, problem
        self.whole = tiling is not None
        if tiling is None:
            problem = fold(problem, target)
            tiling = split_tiling(problem, target)
        teams = team_tilings(unfolded, target) if applies else []
        wins = teams and target.teams and team_wins(unfolded, teams[0], self.whole, problem is not unfolded)
        tiling = tuned(teams[0] if wins else tiling, tiling, teams, problem, target, self.whole)
        problem = unfolded if tiling.team else problem
        self.scratch: dict[str, TensorMeta] = {}
        self.grid = Grid(problem, tiling, target, self.scratch)
        self.refs = {name: ref(problem, name, meta) for name, meta in problem.tensors.items()}
        self._sums: dict[str, Sum] = {}

    def add_intermediates(self, fields: int, *statistics: str) -> None:
        """Add what launches hand on: `fields` partial results for each split, and values for each set."""
        problem, input = self.grid.problem, self.grid.problem.tensors["input"]
        self.scratch["partials"] = floats(
            problem.samples.size * problem.channels * self.grid.partials * fields, input
        )
        self.refs["partials"] = addressed("partials")
        for name in statistics:
            self.scratch[name] = statistic(problem.norm, input)
            self.refs[name] = ref(problem, name, self.scratch[name])

    def in_teams(self) -> list[Launch]:
        """Return the launches that clear the teams' slots, and then do every step."""
        launch = self.grid.stream(TEAM, {**self.refs, "slots": SLOTS})
        self.scratch["slots"], clear = team_slots(
            launch.grid[0], self.grid.problem.tensors["input"], self.grid.target
        )
        return [clear, launch]

    def move_running(self) -> tuple[str, ...]:
        """Add references for the running statistics' new values, if they move. Return their names."""
        updated = () if self.grid.problem.norm.momentum is None else RUNNING
        for name in updated:
            self.refs[name.replace("running", "next")] = self.summed_over_samples(name)
        return updated

    def summed_over_samples(self, name: str, splits: int = 1) -> TensorRef:
        """Return where each split of each sample stores its share of a tensor, to be summed at the end."""
        problem, own = self.grid.problem, self.refs[name]
        meta, samples, channels = problem.tensors[name], problem.samples.size, problem.channels
        shared = meta.numel == channels
        if splits * (samples if shared else 1) == 1:
            return addressed(name, own.row_strides[0], own.row_strides[1], (0,))
        stride = own.row_strides[1]
        self._sums[name] = Sum(channels, splits, stride=stride) if shared else Sum(meta.numel, fixed=splits)
        self.scratch[partial(name)] = floats(self._sums[name].depth(samples) * meta.numel, meta)
        return addressed(partial(name), channels, 1, (samples * channels if splits > 1 else 0,))

    def finish(self, launches: list[Launch], buffers: Buffers) -> Schedule:
        """Return the plan, with a last launch for any sums."""
        samples, target = self.grid.problem.samples.size, self.grid.target
        return finish(
            target, launches + ([sum_launch(self._sums, samples, target)] if self._sums else []), buffers
        )
