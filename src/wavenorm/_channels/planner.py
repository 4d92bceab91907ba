"""Turns a channel norm and a target into launches and buffers. Nothing here touches a device."""

import dataclasses
from collections.abc import Mapping

import torch

from wavenorm._channels.buffers import backward_outputs, forward_outputs, statistic
from wavenorm._channels.grid import Grid, addressed, operand
from wavenorm._channels.norm import PARAMETERS, RUNNING, ChannelNorm, Request
from wavenorm._channels.problem import FULL_SIZE, ChannelProblem, describe
from wavenorm._channels.tiles import MAX_PARTIALS, Tiling, fold, split_tiling, whole_tiling
from wavenorm._channels.tuned import tuned
from wavenorm._kernels.arguments import Operand
from wavenorm._layout import Spec, dense
from wavenorm._planning import Sum, finish, floats, partial, sum_launch, without
from wavenorm._schedule import Buffers, Launch, Schedule
from wavenorm._target import Target

_MERGED_GRADIENTS = tuple(f"grad_{name}" for name in PARAMETERS if name != "input_bias")


def plan_forward(norm: ChannelNorm, inputs: Mapping[str, Spec], statistics: bool, target: Target) -> Schedule:
    """Plan the forward pass, which stores `mean` and `rstd` if `statistics` is set."""
    outputs = forward_outputs(norm, inputs, statistics)
    if inputs["input"].numel == 0:
        return Schedule(target.name, Buffers(inputs, outputs))
    read = inputs if norm.frozen or norm.momentum is not None else without(inputs, *RUNNING, "batches")
    work = _Pass(describe(norm, {**read, **outputs}), target, merges=not norm.frozen)
    grid, updated = work.grid, work.move_running()
    if norm.frozen:
        launches = [grid.tile_by_tile().stream(work.operands, measure=False, merge=False, apply=True)]
    elif work.whole:
        launches = [grid.stream(work.operands, measure=True, merge=True, apply=True)]
    else:
        work.add_intermediates(3, *(() if statistics else ("mean", "rstd")))
        launches = [*_measure(work), _apply(work)]
    return work.finish(launches, Buffers(inputs, outputs, work.scratch, updated=updated))


def plan_measure(norm: ChannelNorm, inputs: Mapping[str, Spec], target: Target) -> Schedule:
    """Plan only a rank's `share`: each channel's count, mean and centred squares."""
    input = inputs["input"]
    outputs = {"share": dense((input.shape[1], 3), torch.float32, input.device)}
    if input.numel == 0:
        return Schedule(target.name, Buffers(inputs, outputs))
    work = _Pass(describe(norm, inputs), target, merges=False)
    work.add_intermediates(3)
    work.operands["share"] = addressed("share")
    return work.finish(_measure(work), Buffers(inputs, outputs, work.scratch))


def plan_merge(norm: ChannelNorm, inputs: Mapping[str, Spec], target: Target) -> Schedule:
    """Plan `mean`, `rstd`, the `total` count and the running statistics. The input is the ranks' shares."""
    shares = inputs["input"]
    ranks, channels, _ = shares.shape
    if ranks > MAX_PARTIALS:
        return Schedule(target.name, reason=f"one launch merges at most {MAX_PARTIALS:,} ranks")
    batch = dense((ranks, channels), torch.float32, shares.device)
    outputs = dict.fromkeys(("mean", "rstd", "total"), statistic(norm, batch))
    if channels == 0:
        return Schedule(target.name, Buffers(inputs, outputs))
    work = _Pass(describe(norm, {**inputs, **outputs, "input": batch}), target, merges=False)
    updated = work.move_running()
    grid = dataclasses.replace(work.grid, tiling=Tiling(work.grid.tiling.shape, splits=ranks))
    merge = grid.merge({**without(work.operands, "input"), "partials": addressed("input")})
    # The kernel takes a channel's splits side by side.
    copies = {"input": dense(shares.shape, torch.float32, shares.device, (1, 0, 2))}
    return work.finish([merge], Buffers(inputs, outputs, copies=copies, updated=updated))


def plan_apply(norm: ChannelNorm, inputs: Mapping[str, Spec], target: Target) -> Schedule:
    """Plan only the output, from a `mean` and an `rstd` that are among the inputs."""
    outputs = forward_outputs(norm, inputs, False)
    if inputs["input"].numel == 0:
        return Schedule(target.name, Buffers(inputs, outputs))
    work = _Pass(describe(norm, {**inputs, **outputs}), target, merges=False)
    return work.finish([_apply(work)], Buffers(inputs, outputs))


def _apply(work: "_Pass") -> Launch:
    operands = work.only(*FULL_SIZE, *PARAMETERS, "mean", "rstd")
    return work.grid.tile_by_tile().stream(operands, measure=False, merge=False, apply=True)


def _measure(work: "_Pass") -> list[Launch]:
    return [
        work.grid.stream(
            work.only("input", "partials"), measure=True, merge=False, apply=False, activation=False
        ),
        work.grid.merge(without(work.operands, *FULL_SIZE, "weight", "bias", "mod_scale", "mod_shift")),
    ]


def plan_backward(
    norm: ChannelNorm, inputs: Mapping[str, Spec], request: Request, target: Target
) -> Schedule:
    """Plan the backward pass."""
    outputs = backward_outputs(norm, inputs, request)
    if inputs["input"].numel == 0 or not outputs:
        return Schedule(target.name, Buffers(inputs, outputs))
    applies = not norm.frozen and bool(outputs.keys() & {"grad_input", "grad_input_bias"})
    merged = [name for name in _MERGED_GRADIENTS if name in outputs]
    work = _Pass(describe(norm, {**inputs, **outputs}), target, merges=applies or bool(merged))
    for name in merged:
        work.operands[name] = work.summed_over_samples(name)
    if "grad_input_bias" in outputs:
        work.operands["grad_input_bias"] = work.summed_over_samples(
            "grad_input_bias", work.grid.tiling.splits
        )

    grid = work.grid
    if work.whole or not (applies or merged):
        launches = [grid.stream(work.operands, measure=True, merge=work.whole, apply=applies)]
    else:
        work.add_intermediates(2, *(("drift", "stretch") if applies else ()))
        later = ("grad_input", "grad_input_bias") if applies else ()
        launches = [
            grid.stream(
                without(work.operands, *merged, *later, "drift", "stretch"),
                measure=True,
                merge=False,
                apply=False,
            ),
            grid.merge(work.only("partials", "weight", "bias", "mod_scale", "drift", "stretch", *merged)),
        ]
        if applies:
            launches.append(_apply_backward(grid, without(work.operands, *merged, "partials")))
    return work.finish(launches, Buffers(inputs, outputs, work.scratch))


def plan_apply_backward(
    norm: ChannelNorm, inputs: Mapping[str, Spec], request: Request, target: Target
) -> Schedule:
    """Plan only the input's gradient, from a `drift` and a `stretch` that are among the inputs."""
    outputs = backward_outputs(norm, inputs, request)
    if inputs["input"].numel == 0:
        return Schedule(target.name, Buffers(inputs, outputs))
    work = _Pass(describe(norm, {**inputs, **outputs}), target, merges=False)
    return work.finish([_apply_backward(work.grid, work.operands)], Buffers(inputs, outputs))


def _apply_backward(grid: Grid, operands: Mapping[str, Operand]) -> Launch:
    dtypes = {name: spec.dtype for name, spec in grid.problem.tensors.items()}
    # After a ReLU the residual's gradient is grad_z to the bit, which saves reading the output again.
    reused = (
        grid.problem.norm.activation == "relu" and dtypes.get("grad_post_residual") == dtypes["grad_output"]
    )
    if reused:
        operands = {**without(operands, "output"), "grad_output": operands["grad_post_residual"]}
    operands = without(operands, "grad_post_residual")
    # A loop pays where a thread has many channels' coefficients to load, or programs store partial sums.
    if not (grid.problem.interleaved or "grad_input_bias" in operands):
        grid = grid.tile_by_tile()
    return grid.stream(operands, measure=False, merge=False, apply=True, activation=not reused)


class _Pass:
    """A pass's grid, and the operands, scratch tensors and final sums that planning gathers for it."""

    def __init__(self, problem: ChannelProblem, target: Target, merges: bool) -> None:
        tiling = whole_tiling(problem, target) if merges else None
        self.whole = tiling is not None
        if tiling is None:
            problem = fold(problem, target)
            tiling = split_tiling(problem, target)
        tiling = tuned(tiling, problem, target, self.whole)
        self.scratch: dict[str, Spec] = {}
        self.grid = Grid(problem, tiling, target, self.scratch)
        self.operands = {name: operand(problem, name, spec) for name, spec in problem.tensors.items()}
        self._sums: dict[str, Sum] = {}

    def only(self, *names: str) -> dict[str, Operand]:
        """Return those of the named operands that exist."""
        return {name: self.operands[name] for name in names if name in self.operands}

    def add_intermediates(self, fields: int, *statistics: str) -> None:
        """Add what launches hand on: `fields` partial results for each split, and values for each set."""
        problem, input = self.grid.problem, self.grid.problem.tensors["input"]
        self.scratch["partials"] = floats(
            problem.samples.size * problem.channels * self.grid.partials * fields, input
        )
        self.operands["partials"] = addressed("partials")
        for name in statistics:
            self.scratch[name] = statistic(problem.norm, input)
            self.operands[name] = operand(problem, name, self.scratch[name])

    def move_running(self) -> tuple[str, ...]:
        """Add the operands that take the running statistics' new values, if they move. Return their names."""
        updated = () if self.grid.problem.norm.momentum is None else RUNNING
        for name in updated:
            self.operands[name.replace("running", "next")] = self.summed_over_samples(name)
        return updated

    def summed_over_samples(self, name: str, splits: int = 1) -> Operand:
        """Return where each split of each sample stores its share of a tensor, to be summed at the end."""
        problem, own = self.grid.problem, self.operands[name]
        spec, samples, channels = problem.tensors[name], problem.samples.size, problem.channels
        shared = spec.numel == channels
        if splits * (samples if shared else 1) == 1:
            return addressed(name, own.row_strides[0], own.row_strides[1], (0,))
        stride = own.row_strides[1]
        self._sums[name] = Sum(channels, splits, stride=stride) if shared else Sum(spec.numel, fixed=splits)
        self.scratch[partial(name)] = floats(self._sums[name].values(samples), spec)
        return addressed(partial(name), channels, 1, (samples * channels if splits > 1 else 0,))

    def finish(self, launches: list[Launch], buffers: Buffers) -> Schedule:
        """Return the plan, with a last launch for any sums."""
        samples, target = self.grid.problem.samples.size, self.grid.target
        return finish(
            target, launches + ([sum_launch(self._sums, samples, target)] if self._sums else []), buffers
        )
