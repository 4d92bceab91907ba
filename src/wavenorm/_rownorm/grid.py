"""Turns a problem and its tiling into the arguments of the row kernels."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from wavenorm._core.axes import UNIT, Axis, flat_index, needs_long_offsets
from wavenorm._core.integers import ceil_div
from wavenorm._core.layout import dtype_name
from wavenorm._core.operands import Shape, gradients
from wavenorm._core.planning import Sum, kernel_name, register_limit
from wavenorm._core.schedule import Launch
from wavenorm._core.target import Target
from wavenorm._kernels.arguments import Axes, Policy, Regime, Space, TensorRef, Tile
from wavenorm._rownorm import dropout, glu
from wavenorm._rownorm.kernels.arguments import Numbers, Steps
from wavenorm._rownorm.operands import BROADCAST, MODULATION, OPERANDS, stage_of
from wavenorm._rownorm.problem import RowProblem, is_small
from wavenorm._rownorm.rope import stage as rope
from wavenorm._rownorm.rope.description import TABLES
from wavenorm._rownorm.tiles.shapes import Tiling


class Grid:
    """A problem cut into segments of columns and tiles of rows."""

    def __init__(self, problem: RowProblem, tiling: Tiling, target: Target, summed: bool = False) -> None:
        """`summed` says that the input is a sum which forward stored."""
        self.summed = summed
        self.problem = problem
        self.tiling = tiling
        self.target = target
        self._warps = tiling.shape.threads // target.wave
        # The columns that tiles must cover. A window starts before its row.
        self._span = problem.width + tiling.phases - 1
        self.segments = ceil_div(self._span, tiling.segment_width)
        self.looped = min(tiling.segment_width, problem.width) > tiling.shape.columns
        self.row_tiles = ceil_div(problem.row_count, tiling.shape.rows * tiling.phases) * tiling.phases

    def refs(self, names: Iterable[str]) -> dict[str, TensorRef]:
        """Address some of the problem's tensors."""
        problem, refs = self.problem, {name: self.ref(name) for name in names}
        refs |= {} if problem.norm.rope is None else rope.with_steps(refs, problem.tensors)
        return refs | (glu.into_packed(refs, problem.width) if problem.norm.packed else {})

    def ref(self, like: str, name: str | None = None, *, spacing: int = 1, segment: int = 0) -> TensorRef:
        """Address a tensor of the problem, or a scratch tensor `name` that follows its layout.

        The scratch tensor's strides are `spacing` times as long, and `segment` between segments.
        """
        parts = [axis.strides[like] * spacing for axis in self.problem.parts]
        rows = tuple(axis.strides[like] * spacing for axis in self.problem.rows)
        columns = tuple(axis.strides[like] for axis in self.problem.columns)
        return self._addressed(like, name or like, (segment, *parts, 0), rows, columns)

    def partial_gradient(self, like: str, name: str) -> tuple[TensorRef, Sum]:
        """Address the partial sums of a gradient, with a layer for each place where the kernel repeats it."""
        size, layers = self.problem.tensors[like].numel, 1

        def strides(axes: Iterable[Axis]) -> tuple[int, ...]:
            nonlocal layers
            found = []
            for axis in axes:
                found.append(axis.strides[like] or layers * size)
                layers *= 1 if axis.strides[like] else axis.size
            return tuple(found)

        parts = strides(self.problem.parts)
        if self.problem.shapes[like] is Shape.ROW:
            rows = strides(self.problem.rows)
            ref = self._addressed(like, name, (layers * size, *parts, 0), rows, ())
            return ref, Sum(size, fixed=layers * self.segments)
        columns, rows = strides(self.problem.columns), (0,) * len(self.problem.rows)
        return self._addressed(like, name, (0, *parts, layers * size), rows, columns), Sum(
            size, per_program=layers
        )

    def launch(
        self, way: str, regime: Regime, refs: Any, programs: int, arguments: Mapping[str, Any], slots: int = 1
    ) -> Launch:
        """Launch the "forward" or "backward" kernel, with `programs` for each segment of each part."""
        problem, norm, shape = self.problem, self.problem.norm, self.tiling.shape
        space = Space(
            programs=Axes((self.segments, *(axis.size for axis in problem.parts), 1), 1),
            rows=flat_index(problem.rows, vectorized=problem.strided),
            columns=flat_index(problem.columns, vectorized=not problem.strided),
            width=problem.width,
            segment_width=self.tiling.segment_width,
        )
        steps = Steps(
            norm.kind != "none",
            norm.centred,
            dtype_name(norm.sum_dtype),
            dtype_name(norm.rounding or torch.float32),
            norm.activation or "",
            norm.gate_first,
            norm.gate_activation,
            self.summed,
            any(name in problem.full_size for name in (*MODULATION, *gradients(MODULATION))),
            *problem.heads,
        )
        name = kernel_name(f"row_{way}", *self._words(refs), regime.name)
        constants = {"STEPS": steps, "TILE": self._tile(regime, slots, way == "backward"), "NAME": name}
        registers = self.target.thread_registers(self.tiling.programs_per_unit * shape.threads)
        return Launch(
            f"row_{way}",
            (self.segments * problem.part_count * programs,),
            self._warps,
            (shape.rows, shape.columns),
            f"wavenorm._rownorm.kernels.{way}",
            {
                "tensors": refs,
                "space": space,
                "row_count": problem.row_count,
                "numbers": self._numbers(),
                "patience": self.target.patience if self.tiling.team else None,
                **arguments,
                **constants,
            },
            # Teams count on that many programs being resident.
            register_limit(registers, self.target) if self.tiling.team else {},
        )

    def _words(self, refs: Any) -> list[str | None]:
        """Name the norm and the fusions that a launch holds."""
        norm = self.problem.norm
        used = {name.removeprefix("grad_") for name, ref in refs._asdict().items() if ref is not None}
        used |= {"residual"} if "sum" in used else set()
        operands = (each for name, each in OPERANDS.items() if name in used)
        steps = [
            each.step or each.name if stage_of(each.name, norm) is each.stage else each.early
            for each in operands
        ]
        if norm.kind != "none":
            steps.insert(0, f"{norm.kind}_norm")
        elif "gate" in steps:
            steps = ["glu", norm.gate_activation, *(each for each in steps if each != "gate")]
        return [*dict.fromkeys(steps), norm.activation, norm.format.dtype if norm.format else None]

    def _numbers(self) -> Numbers:
        norm, tensors, p = self.problem.norm, self.problem.tensors, self.problem.norm.dropout_p
        below, factor = (dropout.threshold(p), dropout.kept_factor(p)) if p else (None, None)
        table_rows = tensors["cos"].shape[0] if "positions" in tensors else None
        return Numbers(norm.weight_offset or None, below, factor, table_rows, norm.limit)

    def _addressed(
        self, like: str, name: str, program: tuple[int, ...], rows: tuple[int, ...], columns: tuple[int, ...]
    ) -> TensorRef:
        shape = self.problem.shapes[like]
        by_row = like.removeprefix("grad_") in BROADCAST and shape is not Shape.BROADCAST
        columns = () if by_row and shape is Shape.ROW else columns
        # Units for small tensors would compile a kernel for each size of batch.
        unit = 1 if is_small(like) or not columns else UNIT
        program_units = tuple(math.gcd(stride, unit) if stride else 0 for stride in program)
        row_units = tuple(math.gcd(stride, unit) for stride in rows)
        if self.tiling.one_token and like in (*TABLES, "positions"):
            row_units = (0, *row_units[1:])
        column_units = tuple(math.gcd(stride, unit) for stride in columns)
        return TensorRef(
            name, program + rows, columns, program_units + row_units, column_units, Policy(BY_ROW=by_row)
        )

    def _tile(self, regime: Regime, slots: int, backward: bool) -> Tile:
        problem, tiling, shape = self.problem, self.tiling, self.tiling.shape
        last_tile = (self._span - 1) // shape.columns * shape.columns
        windowed, sides = tiling.phases > 1, 1 + problem.heads.in_halves
        return Tile(
            shape.rows,
            shape.block,
            shape.chunks,
            regime,
            whole_chunks=max(problem.width - last_tile, 0) // (sides * shape.block) * sides,
            strided=problem.strided,
            axis=0 if problem.strided else 1,
            run=problem.vector if windowed else problem.widest_run,
            phases=tiling.phases,
            overhang=windowed and problem.row_count % tiling.phases != 0,
            lone_rows=backward and problem.has_lone_rows,
            one_token=tiling.one_token,
            long_offsets=needs_long_offsets(problem.tensors.values()),
            looped=self.looped,
            segment_slots=shape.threads if tiling.team else slots,
            stages=tiling.stages,
            prefetch=tiling.prefetch,
            reread=tiling.reread,
        )
