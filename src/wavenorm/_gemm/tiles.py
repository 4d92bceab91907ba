"""The tilings that are worth trying for a GEMM. The first is the default, and autotuning picks among them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from wavenorm._core.integers import ceil_div, pow2, pow2_below
from wavenorm._core.layout import TensorMeta
from wavenorm._core.target import Target
from wavenorm._gemm.capability import uses_tf32
from wavenorm._gemm.problem import Gemm, Term

# A dynamic M is autotuned once for each of these limits. Up to `SKINNY_M`, reading the weight sets the time.
M_BUCKETS = (16, 64, 512)
SKINNY_M = 64
# With no more shared memory than this, that is what limits the resident programs.
SMALL_SHARED_BYTES = 100 * 1024
_MIN_BLOCK_N, _MIN_BLOCK_K = 16, 32
_MAX_SPLIT_K = 8
_NIBBLE_BYTES = 0.5
# The scales of smaller groups take more shared memory than the tiles for nibbles leave.
_MIN_GROUP = 16
# The waves that keep a compute unit busy, and the most that split-K gives it.
_BUSY_WAVES = 6
_SPLIT_WAVES = 8
# The registers that a thread has for its accumulators and its epilogue's tensors together.
_EPILOGUE_REGISTERS = 192
# Narrower copies to shared memory take so many addresses that a large tile spills.
_MIN_COPY_BYTES = 8
# Triton keeps some shared memory for barriers and reductions.
_RESERVED_BYTES = 4096


class Tiling(NamedTuple):
    """A program's share of a GEMM, and how it is compiled."""

    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    split_k: int = 1


class _Reads(NamedTuple):
    """The bytes read for each element of the left operand, of the right ones and of the output."""

    left: int
    right: float
    epilogue: int = 0

    @property
    def nibbles(self) -> bool:
        """Whether the right operand is read two values to a byte."""
        return 0 < self.right < 1

    def step(self, tiling: Tiling) -> int:
        """Return the bytes of one step of a tiling's main loop."""
        return int((tiling.block_m * self.left + tiling.block_n * self.right) * tiling.block_k)


# Lists of (block_m, block_n, block_k in bytes, warps, stages), by the largest M that each is for.
_Table = dict[float, list[tuple[int, int, int, int, int]]]

# These three were timed on an H100. They are for GPUs with asynchronous copies to shared memory.
_PLAIN: _Table = {
    16: [(16, 128, 256, 8, 3), (16, 64, 256, 8, 3), (16, 32, 256, 2, 3)],
    64: [(64, 128, 256, 8, 3), (64, 64, 256, 8, 3), (64, 64, 128, 4, 4)],
    math.inf: [(128, 256, 128, 8, 3), (128, 128, 128, 8, 3), (64, 128, 128, 4, 4)],
}
# The largest tile is slower for int8, and has no registers for fp8's second, precise accumulator.
_QUANTIZED: _Table = {**_PLAIN, math.inf: [(128, 128, 128, 4, 3), (64, 128, 128, 4, 4)]}
# Two warps keep to the synchronous matrix instruction, which takes converted weights sooner: 25 µs against
# 30 µs at M = 16. With a large M, a tall tile converts each weight fewer times.
_WITH_PROLOGUE: _Table = {
    16: [(16, 64, 256, 2, 3), (16, 32, 256, 2, 3)],
    32: [(32, 64, 256, 2, 3), (32, 64, 128, 2, 3)],
    64: [(64, 64, 128, 4, 4), (64, 128, 128, 8, 4)],
    128: [(128, 64, 256, 4, 3), (64, 64, 256, 4, 4)],
    math.inf: [(256, 64, 128, 4, 3), (128, 64, 256, 4, 3)],
}
# For 4-bit weights, timed on an H200. Triton pipelines the scales only if each thread has two.
_NIBBLES: _Table = {16: [(16, 32, 512, 2, 3)], 32: [(32, 64, 256, 2, 3)], SKINNY_M: [(64, 128, 256, 8, 3)]}
# Half the rows leave room for another stage.
_FEW_ROWS: _Table = {8: [(8, 32, 512, 2, 4)]}
# A block within one group has its sums scaled, which are fewer than its weights. Nibbles count as bytes here.
_SCALED_BLOCK = 128
_SCALED_SUMS: _Table = {SKINNY_M: [(64, 128, _SCALED_BLOCK, 8, 5)]}
# On other GPUs, and for unaligned operands, each further stage costs registers.
_THROUGH_REGISTERS: _Table = {
    16: [(16, 64, 256, 4, 2), (16, 32, 256, 2, 2), (16, 64, 128, 4, 2)],
    64: [(64, 64, 128, 4, 2), (64, 128, 128, 8, 2), (64, 32, 256, 4, 2)],
    512: [(64, 64, 128, 4, 2), (64, 128, 128, 8, 2), (128, 128, 64, 8, 2)],
    math.inf: [(128, 128, 64, 8, 2), (128, 128, 128, 8, 2), (128, 256, 64, 8, 2)],
}


def m_bucket(m: int) -> int | None:
    """Return the largest M that is autotuned together with this one, or None if there is no limit."""
    return next((limit for limit in M_BUCKETS if m <= limit), None)


def has_right_prologue(gemm: Gemm, metas: Sequence[TensorMeta]) -> bool:
    """Return whether the right operand is widened or computed on its way to the matrix instruction."""
    first = metas[len(gemm.left.sources)]
    return first.dtype.itemsize < gemm.dtype.itemsize or gemm.right.formula.computes


def tilings(
    gemm: Gemm,
    shape: Sequence[int],
    metas: Sequence[TensorMeta],
    target: Target,
    nibble_groups: Sequence[int] | None = None,
) -> list[Tiling]:
    """Return tilings that fit the target. Of the timed ones, those that fill it come first.

    If the right operand has two values in each byte, `nibble_groups` has each of its scales' group size.
    """
    (batches, m, n), size = gemm.sizes(shape), gemm.dtype.itemsize
    left, right, epilogue = (
        [meta for source, meta in term if source.is_whole(meta)] for term in gemm.by_term(metas)
    )
    reads = _Reads(*(sum(each.dtype.itemsize for each in term) for term in (left, right, epilogue)))
    staged = _staged(gemm, metas, target)
    if not all(map(_is_copyable, (*left, *right))):
        target = dataclasses.replace(target, async_copy=False)
    skinny, table = m <= SKINNY_M, _table(gemm, metas, target)
    timed = skinny and size == 2 and target.async_copy
    if nibble_groups is not None and min(nibble_groups, default=_MIN_GROUP) >= _MIN_GROUP and timed:
        table, reads = _nibble_table(nibble_groups, target), reads._replace(right=_NIBBLE_BYTES)
    # A skinny GEMM's block_k counts the weight's bytes as they are stored, down to half an operand's.
    unit = min(size, max(int(reads.right) // gemm.accumulators, size // 2, 1)) if skinny else size
    waves = {}
    for block_m, block_n, k_bytes, warps, stages in next(table[most] for most in table if m <= most):
        block_k = k_bytes // unit
        if gemm.dtype == torch.float32 and not ("float32" in target.dots or uses_tf32(gemm, target)):
            # Without matrix instructions, a thread holds its operands for a whole block of K.
            block_m, block_n, block_k = min(block_m, 64), min(block_n, 32), _MIN_BLOCK_K
        block_k = min(pow2_below(block_k), max(pow2(gemm.k), _MIN_BLOCK_K))
        tiling = Tiling(block_m, max(min(block_n, pow2(n)), _MIN_BLOCK_N), block_k, warps, stages)
        tiling = _fitted(tiling, gemm, reads, staged, target)
        programs = max(batches * ceil_div(m, tiling.block_m) * ceil_div(n, tiling.block_n), 1)
        if skinny:
            tiling = tiling._replace(split_k=_split_k(tiling, gemm.k, programs, reads, target))
        waves[tiling] = min(programs * warps / target.compute_units, _BUSY_WAVES)
    return sorted(waves, key=waves.__getitem__, reverse=True) if target.async_copy else list(waves)


def _is_copyable(meta: TensorMeta) -> bool:
    """Return whether a tensor's dense axis comes in aligned runs that are worth a copy each."""
    axes = [(size, stride) for size, stride in zip(meta.shape, meta.strides, strict=True) if size > 1]
    run = math.gcd(*(size if stride == 1 else stride for size, stride in axes)) * meta.dtype.itemsize
    return meta.aligned and 1 in meta.strides and run % _MIN_COPY_BYTES == 0


def _table(gemm: Gemm, metas: Sequence[TensorMeta], target: Target) -> _Table:
    if not target.async_copy:
        return _THROUGH_REGISTERS
    if has_right_prologue(gemm, metas):
        return _WITH_PROLOGUE
    return _QUANTIZED if gemm.dtype.itemsize == 1 else _PLAIN


def _nibble_table(groups: Sequence[int], target: Target) -> _Table:
    few_rows = _FEW_ROWS if target.shared_bytes > SMALL_SHARED_BYTES else {}
    scaled_sums = _SCALED_SUMS if any(size % _SCALED_BLOCK == 0 for size in groups) else {}
    return few_rows | _NIBBLES | scaled_sums


def _staged(gemm: Gemm, metas: Sequence[TensorMeta], target: Target) -> _Reads:
    """Return what each stage may hold in LDS, where even a scale that is broadcast can take a whole tile."""
    operands = gemm.by_term(metas)[:2]
    return _Reads(*(target.direct_to_lds * sum(meta.dtype.itemsize for _, meta in term) for term in operands))


def _fitted(tiling: Tiling, gemm: Gemm, reads: _Reads, staged: _Reads, target: Target) -> Tiling:
    """Shrink a tiling until its accumulators and a step's operands fit in shared memory and in registers."""
    size, operands = gemm.dtype.itemsize, (gemm.left, gemm.right)

    def extra(term: Term, read: float, needed: int) -> int:
        """An operand that is not multiplied as it was loaded takes shared memory once more."""
        return 0 if target.async_copy and read == needed and not term.formula.computes else needed

    right_size = size * gemm.accumulators
    converted = _Reads(extra(gemm.left, reads.left, size), extra(gemm.right, reads.right, right_size))

    def fits(each: Tiling) -> bool:
        loaded, stored_again = reads.step(each), converted.step(each)
        # Nibbles stay packed until the matrix instruction takes them.
        sides = zip((each.block_m, each.block_n // (4 if reads.nibbles else 1)), operands, strict=True)
        floats = sum(side * len(term.formula.results) for side, term in sides if term.formula.computes)
        if target.async_copy:
            shared, registers, per_thread = each.stages * loaded + stored_again, floats * each.block_k, 64
        else:
            shared = each.stages * staged.step(each) + stored_again
            registers, per_thread = floats * each.block_k + loaded // 4, 96
        threads = each.warps * target.wave
        # Beside the most accumulators, widened weights would spill: 9 ms against 1 ms for two of int8.
        full = target.async_copy and each.block_m * each.block_n * gemm.accumulators >= 128 * threads
        if full and each.block_n * each.block_k * converted.right > 128 * threads:
            return False
        return shared <= target.shared_bytes - _RESERVED_BYTES and registers <= per_thread * threads

    def holds_accumulators(each: Tiling) -> bool:
        values = each.block_m * each.block_n / (each.warps * target.wave)
        beside_operands = values * gemm.accumulators <= (128 if target.async_copy else 64)
        return beside_operands and values * (gemm.accumulators + reads.epilogue / 4) <= _EPILOGUE_REGISTERS

    while not holds_accumulators(tiling):
        tiling = _halved(tiling)
    while not fits(tiling):
        if tiling.block_k > _MIN_BLOCK_K:
            tiling = tiling._replace(block_k=tiling.block_k // 2)
        elif tiling.stages > 2:
            tiling = tiling._replace(stages=tiling.stages - 1)
        else:
            tiling = _halved(tiling)
    return tiling


def _halved(tiling: Tiling) -> Tiling:
    if tiling.block_n >= tiling.block_m:
        return tiling._replace(block_n=tiling.block_n // 2)
    return tiling._replace(block_m=tiling.block_m // 2)


def _split_k(tiling: Tiling, k: int, programs: int, reads: _Reads, target: Target) -> int:
    """Split K while all programs still run at once, and each fills its pipeline."""
    fitting = target.shared_bytes // max(tiling.stages * reads.step(tiling), 1)
    resident = min(fitting, _SPLIT_WAVES // tiling.warps) if target.async_copy else 3
    steps = ceil_div(k, tiling.block_k)
    return pow2_below(min(resident * target.compute_units / programs, steps / tiling.stages, _MAX_SPLIT_K))
