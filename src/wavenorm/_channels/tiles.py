"""The tile rules for channel norms: whether programs take whole sets, and if not, how sets are split."""

from typing import NamedTuple

from wavenorm._channels.problem import ChannelProblem
from wavenorm._integers import ceil_div, pow2, pow2_below, pow4
from wavenorm._planning import Shape, fill
from wavenorm._target import MIN_WAVES, Target

_CHUNKS = 4
# The largest program whose threads have registers for that many chunks.
_MAX_THREADS = 512
# One program gets through this many values, twice, in the time that two more launches take.
_SERIAL_VALUES = 2**15
# The most that a program may read and still find in the cache, with the whole chip doing the same.
_CACHED_BYTES = 256 * 1024
# A split stores twelve bytes for each row. This keeps them under 5% of what it reads.
_MIN_SPLIT_WIDTH = 128
# The partial results of a channel that one merging tile holds.
_MAX_PARTIALS = 2048
_MERGED_VALUES = 4096
_SECTOR_BYTES = 32


class Tiling(NamedTuple):
    """A tile's shape, and how programs use it. `Tile` and `ChannelSteps` explain the fields."""

    shape: Shape
    splits: int = 1
    slots: int = 1
    stages: int = 1
    # The most that a thread may use.
    registers: int = 128


def whole_tiling(problem: ChannelProblem, target: Target) -> Tiling | None:
    """Return a tiling whose programs take whole sets in one launch, or None if splitting them is faster."""
    members, threads = problem.members, 2 * MIN_WAVES * target.wave
    tiling = _whole_candidate(problem, threads, 8 * problem.vector, target)
    if not problem.interleaved and _count_tiles(problem, tiling) > 1:
        larger = _whole_candidate(problem, _MAX_THREADS, 1, target)
        tiling = larger if _count_tiles(problem, larger) == 1 else tiling
    if _is_small(problem, tiling, target):
        return tiling

    # Splitting would give these full tiles and wide accesses.
    wasteful = members != pow2(members) if problem.interleaved else fold(problem, target) is not problem
    short = problem.interleaved and problem.width < _MIN_SPLIT_WIDTH
    read = tiling.shape.rows // tiling.slots * members * problem.width * problem.bytes_read
    if _count_programs(problem, tiling) >= target.compute_units and (
        short or (read <= _CACHED_BYTES and not wasteful)
    ):
        return tiling
    # Fewer channels across waste bandwidth, which a small input has to spare.
    narrow = _whole_candidate(problem, threads, 2 * problem.vector, target)
    return narrow if _is_small(problem, narrow, target) else None


def fold(problem: ChannelProblem, target: Target) -> ChannelProblem:
    """Turn small planes into rows of pixels, if reading plane by plane would waste parts of sectors."""
    folded = problem.folded()
    if folded is None or folded.width < _MIN_SPLIT_WIDTH or folded.spread > _MAX_PARTIALS:
        return problem
    plane_bytes = folded.spread * problem.itemsize
    ragged = plane_bytes % _SECTOR_BYTES or plane_bytes < 4 * _SECTOR_BYTES
    # Pixels use up a channel's partial results, which may leave too few splits to fill the chip.
    tiling = split_tiling(folded, target)
    programs = ceil_div(folded.rows.size, tiling.shape.rows) * tiling.splits
    enough = min(0.9 * target.compute_units, folded.rows.size * folded.width / _SERIAL_VALUES)
    return folded if ragged and programs >= enough else problem


def split_tiling(problem: ChannelProblem, target: Target) -> Tiling:
    """Split every row between as many looping programs as the chip holds at once."""
    shape = _streaming_shape(problem, 1 if problem.backward else 2, target)
    stages = _stages(problem, shape, target)
    # Where nothing is loaded ahead, more programs must hide the latency.
    per_unit = 2 if stages > 1 else 4
    pieces = problem.samples.size * ceil_div(problem.rows.size, shape.rows)
    if per_unit * target.compute_units % pieces and (per_unit - 1) * target.compute_units % pieces == 0:
        # One fewer gives every compute unit the same number.
        per_unit = max(per_unit - 1, 2)
    splits = min(
        fill(per_unit * target.compute_units, pieces),
        problem.width // max(shape.columns, _MIN_SPLIT_WIDTH),
        _MAX_PARTIALS // problem.spread,
    )
    return Tiling(shape, max(splits, 1), stages=stages)


def frozen_tiling(problem: ChannelProblem, target: Target) -> Tiling:
    """Give each tile a program, for a forward pass that has nothing to measure."""
    shape = _streaming_shape(problem, _CHUNKS, target)
    return Tiling(shape, ceil_div(problem.width, shape.columns))


def merge_tiling(problem: ChannelProblem, partials: int, target: Target) -> Tiling:
    """Hold each channel's partial results in one row. Blocks go up in fours, so that few are compiled."""
    block = min(pow4(partials), _MAX_PARTIALS)
    slots = min(pow2(problem.members), _MERGED_VALUES // block)
    threads = MIN_WAVES * target.wave
    # Latency sets this launch's time, so a program takes no more sets than give each thread a value.
    sets = min(pow2_below(threads / (slots * block)), pow2(problem.channels // problem.members))
    return Tiling(
        Shape(sets * slots, block, 1, 2 * threads if slots * block > 8 * threads else threads), slots=slots
    )


def _is_small(problem: ChannelProblem, tiling: Tiling, target: Target) -> bool:
    """Return whether the programs all run at once, and finish before splitting would pay."""
    values = _count_tiles(problem, tiling) * tiling.shape.rows * tiling.shape.columns
    return values <= _SERIAL_VALUES and _count_programs(problem, tiling) <= 2 * target.compute_units


def _count_programs(problem: ChannelProblem, tiling: Tiling) -> int:
    return problem.samples.size * ceil_div(
        problem.channels // problem.members, tiling.shape.rows // tiling.slots
    )


def _count_tiles(problem: ChannelProblem, tiling: Tiling) -> int:
    return ceil_div(problem.members, tiling.slots) * ceil_div(problem.width, tiling.shape.columns)


def _whole_candidate(problem: ChannelProblem, threads: int, across: int, target: Target) -> Tiling:
    members = pow2(problem.members)
    most = members * pow2(problem.channels // problem.members)
    shape = _shape(problem, threads, _CHUNKS, max(across, min(members, threads)), most, target)
    tiling = Tiling(shape, slots=min(members, shape.rows))
    if _count_tiles(problem, tiling) == 1:
        return tiling
    return tiling._replace(stages=_stages(problem, shape, target), registers=255 if problem.backward else 128)


def _streaming_shape(problem: ChannelProblem, chunks: int, target: Target) -> Shape:
    rows, vector = problem.rows.size, problem.vector
    # The widest run of channels that leaves the last block of rows nearly full.
    widths = (4 * vector,) if problem.mixed else (16 * vector, 8 * vector, 4 * vector)
    across = next((each for each in widths if -rows % each <= rows / 8), widths[-1])
    return _shape(problem, 2 * MIN_WAVES * target.wave, chunks, across, pow2(rows), target)


def _shape(
    problem: ChannelProblem, threads: int, chunks: int, across: int, most: int, target: Target
) -> Shape:
    """Give each thread a vector in each chunk. Take `across` rows if they are dense, `most` at most."""
    # Loads of one element take an address each, so a thread has registers for fewer.
    vector = problem.vector if problem.run > 1 else problem.vector // 2
    values, width = threads * vector, problem.width
    if problem.interleaved:
        block = min(max(values // min(across, most), 1), pow2(ceil_div(width, chunks)))
    else:
        # Four threads or more take whole sectors with every access.
        block = min(pow2(max(ceil_div(width, chunks), min(width, 4 * vector))), values)
    rows = min(values // block, most)
    return Shape(rows, block, min(chunks, ceil_div(width, block)), max(rows * block // vector, target.wave))


def _stages(problem: ChannelProblem, shape: Shape, target: Target) -> int:
    """Return the depth of a loop's pipeline. Only accesses of four bytes or more can be loaded ahead."""
    if not target.async_copy or problem.run * problem.itemsize < 4:
        return 1
    tile_bytes = shape.rows * shape.columns * problem.bytes_read
    return 1 + min(max(24 * 1024 // tile_bytes, 2), 3, target.shared_bytes // 3 // tile_bytes)
