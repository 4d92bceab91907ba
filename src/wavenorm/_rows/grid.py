"""Turns a problem and its tiling into the arguments of the row kernels."""

import math
from typing import Any

import torch

from wavenorm._axes import UNIT, flat_index, needs_long_offsets
from wavenorm._integers import ceil_div
from wavenorm._kernels.arguments import Axes, Operand, Space, Steps, Tile
from wavenorm._layout import dtype_name
from wavenorm._rows.problem import SMALL, RowProblem
from wavenorm._rows.tiles.shapes import Tiling
from wavenorm._schedule import Launch
from wavenorm._target import Target


class Grid:
    """A problem cut into segments of columns and tiles of rows."""

    def __init__(self, problem: RowProblem, tiling: Tiling, target: Target) -> None:
        self.problem = problem
        self.tiling = tiling
        self._warps = tiling.shape.threads // target.wave
        # The columns that tiles must cover. A window starts before its row.
        self._span = problem.width + tiling.phases - 1
        self.segments = ceil_div(self._span, tiling.segment_width)
        self.row_tiles = ceil_div(problem.row_count, tiling.shape.rows * tiling.phases) * tiling.phases

    def operand(self, like: str, name: str | None = None, *, spacing: int = 1, segment: int = 0) -> Operand:
        """Address a tensor of the problem, or a scratch tensor `name` that follows its layout.

        The scratch tensor's strides are `spacing` times as long, and `segment` between segments.
        """
        parts = [axis.strides[like] * spacing for axis in self.problem.parts]
        return self._operand(like, name or like, (segment, *parts, 0), spacing)

    def partial_gradient(self, like: str, name: str) -> tuple[Operand, int]:
        """Address a (lanes, repeats, size) array, whose repeats are the parts that share a parameter."""
        size = self.problem.tensors[like].numel
        repeats, parts = 1, []
        for axis in self.problem.parts:
            parts.append(axis.strides[like] or repeats * size)
            repeats *= 1 if axis.strides[like] else axis.size
        return self._operand(like, name, (0, *parts, repeats * size), 1), repeats

    def launch(
        self, kernel: str, operands: tuple[Any, ...], lanes: int, arguments: tuple[Any, ...], **mode: Any
    ) -> Launch:
        """Launch a row kernel with `lanes` programs for each segment of each part."""
        problem, norm, shape = self.problem, self.problem.norm, self.tiling.shape
        space = Space(
            programs=Axes((self.segments, *(axis.size for axis in problem.parts), 1), 1),
            rows=flat_index(problem.rows, vectorized=problem.strided),
            columns=flat_index(problem.columns, vectorized=not problem.strided),
            width=problem.width,
            segment_width=self.tiling.segment_width,
        )
        rounding = dtype_name(norm.rounding or torch.float32)
        steps = Steps(
            norm.centred,
            dtype_name(norm.sum_dtype),
            rounding,
            norm.activation or "",
            norm.gate_first,
            norm.gate_activation,
        )
        arguments = (space, problem.row_count, *arguments, steps, self._tile()._replace(**mode))
        programs = self.segments * problem.part_count * lanes
        return Launch(kernel, (programs,), self._warps, (shape.rows, shape.columns), operands, arguments)

    def _operand(self, like: str, name: str, program: tuple[int, ...], spacing: int) -> Operand:
        rows = tuple(axis.strides[like] * spacing for axis in self.problem.rows)
        columns = tuple(axis.strides[like] for axis in self.problem.columns)
        # Units for small tensors would compile a kernel for each size of batch.
        unit = 1 if like in SMALL else UNIT
        program_units = tuple(math.gcd(stride, unit) if stride else 0 for stride in program)
        row_units = tuple(math.gcd(stride, unit) for stride in rows)
        column_units = tuple(math.gcd(stride, unit) for stride in columns)
        return Operand(name, program + rows, columns, program_units + row_units, column_units)

    def _tile(self) -> Tile:
        problem, tiling, shape = self.problem, self.tiling, self.tiling.shape
        last_tile = (self._span - 1) // shape.columns * shape.columns
        windowed = tiling.phases > 1
        return Tile(
            shape.rows,
            shape.block,
            shape.chunks,
            whole_chunks=max(problem.width - last_tile, 0) // shape.block,
            strided=problem.strided,
            axis=0 if problem.strided else 1,
            run=problem.vector if windowed else problem.widest_run,
            phases=tiling.phases,
            overhang=windowed and problem.row_count % tiling.phases != 0,
            long_offsets=needs_long_offsets(problem.tensors.values()),
            looped=min(tiling.segment_width, problem.width) > shape.columns,
            stages=tiling.stages,
            prefetch=tiling.prefetch,
            reread=tiling.reread,
        )
