"""Turns a channel norm and a target into launches and buffers. Nothing here touches a device."""

from collections.abc import Mapping

from wavenorm._channels.buffers import backward_outputs, forward_outputs, statistic
from wavenorm._channels.grid import Grid, addressed, operand
from wavenorm._channels.norm import PARAMETERS, RUNNING, ChannelNorm, Request
from wavenorm._channels.problem import FULL_SIZE, ChannelProblem, describe
from wavenorm._channels.tiles import fold, split_tiling, whole_tiling
from wavenorm._channels.tuned import tuned
from wavenorm._kernels.arguments import Operand
from wavenorm._layout import Spec
from wavenorm._planning import Sum, finish, floats, partial, sum_launch, without
from wavenorm._schedule import Buffers, Launch, Schedule
from wavenorm._target import Target

_MERGED_GRADIENTS = tuple(f"grad_{name}" for name in PARAMETERS if name != "input_bias")


def plan_forward(norm: ChannelNorm, inputs: Mapping[str, Spec], statistics: bool, target: Target) -> Schedule:
    """Plan the forward pass, which stores `mean` and `rstd` if `statistics` is set."""
    outputs = forward_outputs(norm, inputs, statistics)
    if inputs["input"].numel == 0:
        return Schedule(target.name, Buffers(inputs, outputs))
    updated = () if norm.momentum is None else RUNNING
    read = inputs if norm.frozen or updated else without(inputs, *RUNNING, "batches")
    work = _Pass(describe(norm, {**read, **outputs}), target, merges=not norm.frozen)
    for name in updated:
        work.operands[name.replace("running", "next")] = work.summed_over_samples(name)

    grid = work.grid
    if norm.frozen:
        launches = [grid.tile_by_tile().stream(work.operands, measure=False, merge=False, apply=True)]
    elif work.whole:
        launches = [grid.stream(work.operands, measure=True, merge=True, apply=True)]
    else:
        work.add_intermediates(3, *(() if statistics else ("mean", "rstd")))
        launches = [
            *_measure(work),
            grid.tile_by_tile().stream(
                work.only(*FULL_SIZE, *PARAMETERS, "mean", "rstd"), measure=False, merge=False, apply=True
            ),
        ]
    return work.finish(launches, Buffers(inputs, outputs, work.scratch, updated=updated))


def plan_measure(norm: ChannelNorm, inputs: Mapping[str, Spec], target: Target) -> Schedule:
    """Plan only the statistics of an input that is not empty: `mean` and the unbiased `variance`."""
    outputs = dict.fromkeys(("mean", "rstd", "variance"), statistic(norm, inputs["input"]))
    work = _Pass(describe(norm, {**inputs, **outputs}), target, merges=False)
    work.add_intermediates(3)
    return work.finish(_measure(work), Buffers(inputs, outputs, work.scratch))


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
