"""Reduces a row norm's shapes and strides to a few merged axes, shared by all its tensors."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

from wavenorm._axes import Axis, merge, run_length
from wavenorm._layout import VECTOR_BYTES, Spec
from wavenorm._rows.norm import MODULATION, PARAMETERS, RowNorm

STATISTICS = ("mean", "rstd")
PARAMETER_GRADIENTS = tuple(f"grad_{name}" for name in PARAMETERS)
_PER_COLUMN = (*PARAMETERS, *PARAMETER_GRADIENTS, "smooth_scale")
# These are addressed by the row alone. Quantizing finds its own way along their last axis.
SMALL = (*STATISTICS, "scale", "expert_ids")
_PER_ROW = (*SMALL, "data")


@dataclasses.dataclass(frozen=True)
class RowProblem:
    """A norm over `columns`, for every point of `parts` and `rows`. Axes go fastest first.

    Parameters vary along the parts, such as heads and groups, and are the same for all rows.
    """

    norm: RowNorm
    tensors: Mapping[str, Spec]
    parts: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    # Whether some activation is dense along the first row axis, and not along its columns.
    strided: bool

    @property
    def width(self) -> int:
        """The number of values behind each statistic."""
        return math.prod(axis.size for axis in self.columns)

    @property
    def row_count(self) -> int:
        """The number of rows in each part."""
        return math.prod(axis.size for axis in self.rows)

    @property
    def part_count(self) -> int:
        """The number of parts."""
        return math.prod(axis.size for axis in self.parts)

    @functools.cached_property
    def activations(self) -> list[str]:
        """The names of the tensors that have the input's shape."""
        return _activations(self.tensors)

    @property
    def itemsize(self) -> int:
        """The bytes in an element of the narrowest activation."""
        return min(self.tensors[name].dtype.itemsize for name in self.activations)

    @property
    def vector(self) -> int:
        """The elements in a 16-byte access to the narrowest activation."""
        return VECTOR_BYTES // self.itemsize

    @property
    def bytes_read(self) -> int:
        """The bytes that backward reads for each value."""
        read = [
            name
            for name in ("input", "grad_output", "grad_sum", "gate", "post_residual")
            if name in self.tensors
        ]
        return sum(self.tensors[name].dtype.itemsize for name in read)

    @property
    def widest_run(self) -> int:
        """The most elements that one access to any activation can take."""
        return max(self._runs, default=1)

    @property
    def narrowest_run(self) -> int:
        """The most elements that one access to every activation can take."""
        return min(self._runs, default=1)

    @functools.cached_property
    def _runs(self) -> list[int]:
        runs = []
        for name in self.activations:
            fast = self.rows[0] if self.strided and self.columns[0].strides[name] != 1 else self.columns[0]
            if fast.strides[name] == 0:
                continue
            axes = (*self.parts, *self.rows, *self.columns)
            runs.append(run_length(name, self.tensors[name], fast, axes, self.vector))
        return runs

    @property
    def packed(self) -> bool:
        """Whether every activation is one aligned matrix with no gaps."""
        return (len(self.parts), len(self.rows), len(self.columns)) == (0, 1, 1) and all(
            self.tensors[name].aligned
            and (self.rows[0].strides[name], self.columns[0].strides[name]) == (self.width, 1)
            for name in self.activations
        )


def statistics_shape(shape: Sequence[int], norm: RowNorm) -> tuple[int, ...]:
    """Return the shape of `mean` and `rstd`: the input's, with groups for its normalized axes."""
    return (*shape[: norm.start], norm.groups, *shape[norm.stop :])


def describe(norm: RowNorm, tensors: Mapping[str, Spec]) -> RowProblem:
    """Return the problem for these tensors, whose names say what each one is."""
    axes = _logical_axes(norm, tensors)
    columns = axes[norm.start + 1 : norm.stop + 1]
    others = axes[: norm.start + 1] + axes[norm.stop + 1 :]
    per_column = [name for name in tensors if name in _PER_COLUMN]
    parts = [axis for axis in others if axis.size > 1 and any(axis.strides[name] for name in per_column)]
    rows = [axis for axis in others if all(axis is not part for part in parts)]

    merged_columns = merge(columns) or [columns[-1]]
    # A lone row keeps the stride that it would have among many. So it compiles to the same code,
    # which sums in the same order.
    merged_rows = merge(rows) or [_lone_row(axes, norm)]
    if "expert_ids" in tensors:
        # A token's choices go together, so that all but the first find it in the cache.
        merged_rows.sort(key=lambda axis: axis.strides["input"] != 0)
    across = [
        axis
        for name in (_activations(tensors) if "data" not in tensors else ())
        if merged_columns[0].strides[name] > 1
        for axis in merged_rows
        if axis.size > 1 and axis.strides[name] == 1
    ]
    merged_rows.sort(key=lambda axis: not (across and axis is across[0]))
    return RowProblem(
        norm, tensors, tuple(merge(parts)), tuple(merged_rows), tuple(merged_columns), bool(across)
    )


def _activations(tensors: Mapping[str, Spec]) -> list[str]:
    return [name for name in tensors if name not in _PER_ROW + _PER_COLUMN]


def _logical_axes(norm: RowNorm, tensors: Mapping[str, Spec]) -> list[Axis]:
    """Return the input's axes, with one for the groups inserted at `norm.start`."""
    start, stop = norm.start, norm.stop
    sizes = list(tensors["input"].shape)
    sizes[start : start + 1] = norm.groups, sizes[start] // norm.groups
    table = {}
    for name, spec in tensors.items():
        strides = list(spec.strides)
        if name in _PER_ROW:
            strides[start + 1 : start + 1] = [0] * (stop - start)
        else:
            if name in _PER_COLUMN:
                strides = [
                    stride if size > 1 else 0 for size, stride in zip(spec.shape, strides, strict=True)
                ]
                if name.removeprefix("grad_") not in MODULATION:
                    strides = [0] * (stop - len(strides)) + strides + [0] * (len(sizes) - 1 - stop)
            strides.insert(start, strides[start] * sizes[start + 1])
        table[name] = strides
    return [Axis(size, {name: table[name][index] for name in table}) for index, size in enumerate(sizes)]


def _lone_row(axes: Sequence[Axis], norm: RowNorm) -> Axis:
    width = math.prod(axis.size for axis in axes[norm.start + 1 : norm.stop + 1])
    nearest = axes[max(norm.start - 1, 0)].strides
    return Axis(
        1, {name: 0 if name in SMALL + _PER_COLUMN else max(nearest[name], width) for name in nearest}
    )
