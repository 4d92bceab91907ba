"""Turns a problem and its tiling into the arguments of the channel kernels."""

import dataclasses
import math
from collections.abc import Mapping

from wavenorm._channelnorm.kernels.arguments import (
    BackwardTensors,
    ChannelSpace,
    ChannelSteps,
    ForwardTensors,
)
from wavenorm._channelnorm.operands import FULL_SIZE, OPERANDS, STATE
from wavenorm._channelnorm.problem import ChannelProblem
from wavenorm._channelnorm.tiles import Tiling, apply_tiling, merge_tiling
from wavenorm._core.axes import UNIT, flat_index, needs_long_offsets
from wavenorm._core.integers import ceil_div
from wavenorm._core.layout import TensorMeta
from wavenorm._core.planning import kernel_name, register_limit
from wavenorm._core.schedule import Launch
from wavenorm._core.target import Target
from wavenorm._kernels.arguments import (
    MERGE,
    REDUCE,
    SINGLE_PASS,
    TEAM,
    TWO_PASS,
    Axes,
    Regime,
    TensorRef,
    Tile,
)


def ref(problem: ChannelProblem, name: str, meta: TensorMeta) -> TensorRef:
    """Address a full-size tensor, or a tensor of shape (channels,) or (samples, channels or groups, ...)."""
    if name in FULL_SIZE:
        rows = problem.samples.strides[name], problem.rows.strides[name]
        columns = tuple(axis.strides[name] for axis in problem.columns)
    else:
        strides = [stride if size > 1 else 0 for size, stride in zip(meta.shape, meta.strides, strict=True)]
        rows, columns = (strides[0], strides[1]) if len(strides) > 1 else (0, sum(strides)), ()
    return addressed(name, *rows, columns)


def addressed(name: str, sample: int = 0, row: int = 0, columns: tuple[int, ...] = ()) -> TensorRef:
    """Return a reference with these strides."""
    row_units = sample and math.gcd(sample, UNIT), math.gcd(row, UNIT)
    return TensorRef(name, (sample, row), columns, row_units, tuple(math.gcd(each, UNIT) for each in columns))


@dataclasses.dataclass(frozen=True)
class Grid:
    """Makes the launches of one pass. `scratch` must hold every scratch tensor by then."""

    problem: ChannelProblem
    tiling: Tiling
    target: Target
    scratch: Mapping[str, TensorMeta]

    @property
    def partials(self) -> int:
        """The partial results of each channel."""
        return self.problem.spread * self.tiling.splits

    def tile_by_tile(self) -> "Grid":
        """Return the grid for a launch that only applies, and sums nothing."""
        return dataclasses.replace(self, tiling=apply_tiling(self.problem, self.target))

    def stream(self, regime: Regime, refs: Mapping[str, TensorRef], *, activation: bool = True) -> Launch:
        """Launch steps that read the full-size tensors. Two passes become one if a tile holds whole sets."""
        problem, tiling = self.problem, self.tiling
        space = _space(
            problem.rows.size,
            problem.spread,
            flat_index(problem.columns, not problem.interleaved),
            problem.width,
        )
        looped = problem.width > tiling.shape.columns and not tiling.single
        if regime is TWO_PASS and problem.members <= tiling.slots and not looped:
            regime = SINGLE_PASS
        axis = 0 if problem.interleaved else 1
        tile = Tile(
            *tiling.shape[:3], regime, strided=problem.interleaved, axis=axis, run=problem.run, looped=looped
        )
        return self._launch(refs, space, tiling, tile, problem.norm.activation if activation else None)

    def merge(self, refs: Mapping[str, TensorRef]) -> Launch:
        """Launch the step that merges partial results."""
        tiling = merge_tiling(self.problem, self.partials, self.target)
        space = _space(self.problem.channels, 1, Axes((1,), 1), self.partials)
        return self._launch(refs, space, tiling, Tile(*tiling.shape[:3], MERGE), None)

    def _launch(
        self,
        refs: Mapping[str, TensorRef],
        space: ChannelSpace,
        tiling: Tiling,
        tile: Tile,
        activation: str | None,
    ) -> Launch:
        problem, norm, shape, merges = self.problem, self.problem.norm, tiling.shape, tile.regime.merges
        way, tensors = ("backward", BackwardTensors) if problem.backward else ("forward", ForwardTensors)
        turns = ceil_div(problem.members, tiling.slots) if merges else 1
        long_offsets = needs_long_offsets((*problem.tensors.values(), *self.scratch.values()))
        kind = "batch" if norm.reduce_batch else "group" if norm.groups else "instance"
        fusions = [name for name in OPERANDS if name not in STATE and {name, f"grad_{name}"} & refs.keys()]
        words = f"{kind}_norm", "eval" * norm.use_running_stats, *fusions, activation, tile.regime.name
        arguments = {
            "tensors": tensors(**refs),
            "space": space,
            "samples": problem.samples.size,
            "splits": tiling.splits,
            "count": float(problem.width * problem.spread),
            **({} if problem.backward else {"eps": norm.eps, "momentum": norm.momentum or 0.0}),
            "patience": self.target.patience if tile.regime is TEAM else None,
            "STEPS": ChannelSteps(
                activation or "", problem.members, norm.use_running_stats, tiling.slots, turns
            ),
            "TILE": tile._replace(
                long_offsets=long_offsets,
                stages=tiling.stages,
                segment_slots=shape.threads if tiling.team else 1,
            ),
            "NAME": kernel_name(f"channel_{way}", *words),
        }
        blocks = ceil_div(space.rows, shape.rows // tiling.slots * problem.members if merges else shape.rows)
        return Launch(
            f"channel_{way}",
            (blocks * problem.samples.size * tiling.splits * (turns if tiling.team else 1),),
            shape.threads // self.target.wave,
            (shape.rows, shape.columns),
            f"wavenorm._channelnorm.kernels.{way}",
            arguments,
            register_limit(min(tiling.registers, self.target.thread_registers(shape.threads)), self.target),
            # These stay to the end, and if they started early would crowd onto the free compute units.
            _early=tile.regime is not REDUCE,
        )


def _space(rows: int, spread: int, columns: Axes, width: int) -> ChannelSpace:
    return ChannelSpace(rows, spread, columns, width, math.gcd(rows, UNIT))
