"""Turns a problem and its tiling into the arguments of the channel kernels."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from wavenorm._axes import UNIT, flat_index, needs_long_offsets
from wavenorm._channels.problem import FULL_SIZE, ChannelProblem
from wavenorm._channels.tiles import REGISTERS, Tiling, apply_tiling, merge_tiling
from wavenorm._integers import ceil_div
from wavenorm._kernels.arguments import Axes, Operand, Tile
from wavenorm._kernels.channel_arguments import (
    ChannelBackwardTensors,
    ChannelForwardTensors,
    ChannelSpace,
    ChannelSteps,
)
from wavenorm._layout import Spec
from wavenorm._planning import register_limit
from wavenorm._schedule import Launch
from wavenorm._target import Target


def operand(problem: ChannelProblem, name: str, spec: Spec) -> Operand:
    """Address an activation, or a tensor of shape (channels,) or (samples, channels or groups, ...)."""
    if name in FULL_SIZE:
        rows = problem.samples.strides[name], problem.rows.strides[name]
        columns = tuple(axis.strides[name] for axis in problem.columns)
    else:
        strides = [stride if size > 1 else 0 for size, stride in zip(spec.shape, spec.strides, strict=True)]
        rows, columns = (strides[0], strides[1]) if len(strides) > 1 else (0, sum(strides)), ()
    return addressed(name, *rows, columns)


def addressed(name: str, sample: int = 0, row: int = 0, columns: tuple[int, ...] = ()) -> Operand:
    """Return an operand with these strides."""
    row_units = sample and math.gcd(sample, UNIT), math.gcd(row, UNIT)
    return Operand(name, (sample, row), columns, row_units, tuple(math.gcd(each, UNIT) for each in columns))


@dataclasses.dataclass(frozen=True)
class Grid:
    """Makes the launches of one pass. `scratch` must hold every scratch tensor by then."""

    problem: ChannelProblem
    tiling: Tiling
    target: Target
    scratch: Mapping[str, Spec]

    @property
    def partials(self) -> int:
        """The partial results of each channel."""
        return self.problem.spread * self.tiling.splits

    def tile_by_tile(self) -> "Grid":
        """Return the grid for a launch that only applies, and sums nothing."""
        return dataclasses.replace(self, tiling=apply_tiling(self.problem, self.target))

    def stream(
        self,
        operands: Mapping[str, Operand],
        *,
        measure: bool,
        merge: bool,
        apply: bool,
        activation: bool = True,
    ) -> Launch:
        """Launch steps that read the activations."""
        problem = self.problem
        space = _space(
            problem.rows.size,
            problem.spread,
            flat_index(problem.columns, not problem.interleaved),
            problem.width,
        )
        looped = problem.width > self.tiling.shape.columns and not self.tiling.single
        tile = Tile(
            *self.tiling.shape[:3],
            strided=problem.interleaved,
            axis=0 if problem.interleaved else 1,
            run=problem.run,
            looped=looped,
            measure=measure,
            apply=apply,
        )
        return self._launch(operands, space, self.tiling, tile, merge, activation)

    def merge(self, operands: Mapping[str, Operand]) -> Launch:
        """Launch the step that merges partial results."""
        tiling = merge_tiling(self.problem, self.partials, self.target)
        space = _space(self.problem.channels, 1, Axes((1,), 1), self.partials)
        return self._launch(
            operands, space, tiling, Tile(*tiling.shape[:3], measure=False, apply=False), True, False
        )

    def _launch(
        self,
        operands: Mapping[str, Operand],
        space: ChannelSpace,
        tiling: Tiling,
        tile: Tile,
        merge: bool,
        activation: bool,
    ) -> Launch:
        problem, norm, shape = self.problem, self.problem.norm, tiling.shape
        turns = ceil_div(problem.members, tiling.slots) if merge else 1
        held = merge and tile.apply and turns == 1 and not tile.looped
        name = norm.activation if activation and norm.activation else ""
        steps = ChannelSteps(name, problem.members, norm.frozen, merge, tiling.slots, turns, held)
        long_offsets = needs_long_offsets((*problem.tensors.values(), *self.scratch.values()))
        tile = tile._replace(long_offsets=long_offsets, stages=tiling.stages)

        blocks = ceil_div(space.rows, shape.rows // tiling.slots * problem.members if merge else shape.rows)
        arguments: tuple[Any, ...] = (
            space,
            problem.samples.size,
            tiling.splits,
            float(problem.width * problem.spread),
        )
        if problem.backward:
            kernel, tensors = "channel_backward", ChannelBackwardTensors
        else:
            kernel, tensors = "channel_forward", ChannelForwardTensors  # type: ignore[assignment]
            arguments += (norm.eps, norm.momentum or 0.0)
        registers = min(REGISTERS, self.target.thread_registers(shape.threads))
        return Launch(
            kernel,
            (blocks * problem.samples.size * tiling.splits,),
            shape.threads // self.target.wave,
            (shape.rows, shape.columns),
            tensors(**operands),
            (*arguments, steps, tile),
            register_limit(registers, self.target),
        )


def _space(rows: int, spread: int, columns: Axes, width: int) -> ChannelSpace:
    return ChannelSpace(rows, spread, columns, width, math.gcd(rows, UNIT))
