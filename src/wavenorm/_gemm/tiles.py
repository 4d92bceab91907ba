"""The tiles that are worth trying for a product. The first is the default, and a race picks among them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from wavenorm._gemm.capability import uses_tf32
from wavenorm._gemm.problem import Gemm
from wavenorm._integers import ceil_div, pow2, pow2_below
from wavenorm._layout import Spec
from wavenorm._target import Target

# Rows up to each of these share their tiles. Up to `SKINNY`, reading the right operand sets the time.
ROW_CLASSES = (16, 64, 512)
SKINNY = 64
_MIN_SIDE, _MIN_DEPTH = 16, 32
_MAX_SPLITS = 8
# Triton keeps some shared memory for barriers and reductions.
_RESERVED_BYTES = 4096


class Tiling(NamedTuple):
    """A program's share of a product, and how it is compiled."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    splits: int = 1


# (rows, columns, bytes of depth, warps, stages), by whether loads land in shared memory unattended. Where
# they do not, each further stage costs registers. A skinny product's rows are its own.
_TABLE = {
    True: {
        16: [(16, 32, 256, 4, 3), (16, 64, 256, 4, 4), (16, 64, 128, 4, 5), (16, 16, 512, 2, 4)],
        64: [(64, 128, 128, 4, 4), (64, 64, 256, 4, 3), (64, 64, 128, 4, 4)],
        512: [(64, 128, 128, 4, 4), (128, 128, 128, 8, 3), (64, 64, 128, 4, 4)],
        None: [(128, 128, 128, 8, 3), (128, 256, 128, 8, 3), (128, 128, 128, 4, 4)],
    },
    False: {
        16: [(16, 64, 256, 4, 2), (16, 32, 256, 2, 2), (16, 64, 128, 4, 2)],
        64: [(64, 64, 128, 4, 2), (64, 128, 128, 8, 2), (64, 32, 256, 4, 2)],
        512: [(64, 64, 128, 4, 2), (64, 128, 128, 8, 2), (128, 128, 64, 8, 2)],
        None: [(128, 128, 64, 8, 2), (128, 128, 128, 8, 2), (128, 256, 64, 8, 2)],
    },
}


def row_class(rows: int) -> int | None:
    """Return the most rows that share tiles with this many, or None if there is no limit."""
    return next((limit for limit in ROW_CLASSES if rows <= limit), None)


def tilings(gemm: Gemm, shape: Sequence[int], specs: Sequence[Spec], target: Target) -> list[Tiling]:
    """Return tilings that fit the target."""
    batches, rows, columns = gemm.sizes(shape)
    left, right, _ = gemm.by_term(specs)
    # The bytes that a step of depth reads, for each row and for each column.
    row_bytes, column_bytes = (
        sum(spec.dtype.itemsize for source, spec in term if all(source.ranks[1:]) and 0 not in spec.strides)
        for term in (left, right)
    )
    stored = min(gemm.dtype.itemsize, max(column_bytes // gemm.products, 1))
    found = []
    for high, wide, depth_bytes, warps, stages in _TABLE[target.async_copy][row_class(rows)]:
        depth = depth_bytes // (stored if rows <= SKINNY else gemm.dtype.itemsize)
        if gemm.dtype == torch.float32 and not ("float32" in target.dots or uses_tf32(gemm, target)):
            # Without matrix instructions, a thread holds its operands for the whole depth.
            high, wide, depth = min(high, 64), min(wide, 32), _MIN_DEPTH
        tiling = Tiling(
            high,
            max(min(wide // gemm.products if wide > 64 else wide, pow2(columns)), _MIN_SIDE),
            min(pow2_below(depth), max(pow2(gemm.depth), _MIN_DEPTH)),
            warps,
            stages,
        )
        tiling = _fitted(tiling, gemm, row_bytes, column_bytes, target)
        if rows <= SKINNY:
            tiling = tiling._replace(splits=_splits(tiling, gemm.depth, batches, columns, target))
        found.append(tiling)
    return list(dict.fromkeys(found))


def _fitted(tiling: Tiling, gemm: Gemm, row_bytes: int, column_bytes: int, target: Target) -> Tiling:
    """Shrink a tiling until a step's operands fit in shared memory and in registers."""
    size, operands = gemm.dtype.itemsize, (gemm.left, gemm.right)
    as_stored = row_bytes == size == column_bytes // gemm.products
    direct = target.async_copy and as_stored and not any(term.formula.computes for term in operands)

    def fits(each: Tiling) -> bool:
        loaded = (each.rows * row_bytes + each.columns * column_bytes) * each.depth
        finished = 0 if direct else (each.rows + each.columns * gemm.products) * size * each.depth
        sides = zip((each.rows, each.columns), operands, strict=True)
        floats = sum(side * len(term.formula.results) for side, term in sides if term.formula.computes)
        if target.async_copy:
            shared, registers, room = each.stages * loaded + finished, floats * each.depth, 64
        else:
            shared, registers, room = finished, floats * each.depth + loaded // 4, 96
        return (
            shared <= target.shared_bytes - _RESERVED_BYTES and registers <= room * each.warps * target.wave
        )

    while not fits(tiling):
        if tiling.depth > _MIN_DEPTH:
            tiling = tiling._replace(depth=tiling.depth // 2)
        elif tiling.stages > 2:
            tiling = tiling._replace(stages=tiling.stages - 1)
        elif tiling.columns >= tiling.rows:
            tiling = tiling._replace(columns=tiling.columns // 2)
        else:
            tiling = tiling._replace(rows=tiling.rows // 2)
    return tiling


def _splits(tiling: Tiling, depth: int, batches: int, columns: int, target: Target) -> int:
    """Split the depth until each compute unit has about three programs, while each fills its pipeline."""
    programs = max(batches * ceil_div(columns, tiling.columns), 1)
    steps = ceil_div(depth, tiling.depth)
    return pow2_below(min(3 * target.compute_units / programs, steps / tiling.stages, _MAX_SPLITS))
