"""The tile rules for channel norms: whether a program or a team takes whole sets, or how they are split.

The times in the comments were measured on an H100 in bfloat16.
"""

from typing import NamedTuple

from wavenorm._channelnorm.problem import ChannelProblem
from wavenorm._core.integers import ceil_div, pow2, pow2_below, pow4
from wavenorm._core.planning import TileShape, fill
from wavenorm._core.target import MIN_WAVES, Target

_CHUNKS = 4
# The largest program whose threads have registers for that many chunks.
_MAX_THREADS = 512
# One program gets through this many values, twice, in the time that two more launches take.
_SERIAL_VALUES = 2**15
# The most that programs of each size may read, and still find much of it in the cache with the whole
# chip doing the same. Smaller programs sum faster: 1.34x a copy against 1.68x for 32 KiB. Larger ones leave
# fewer sets in the cache at once: 1.17x a copy against 1.41x for 256 KiB.
_CACHED_BYTES = {128: 64 * 1024, 256: 192 * 1024, _MAX_THREADS: 1024 * 1024}
# What a member of a team reads between exchanges. Half as much takes 1.57x a copy on an H200, and twice as
# much 1.46x, against 1.35x.
_MEMBER_BYTES = 32 * 1024
# Beyond this, sets that one program takes leave the cache: on an H200, 1.91x a copy against 1.38x at 512 KiB.
_LARGEST_WITHOUT_TEAM = 256 * 1024
# The registers that a thread may use. Spilling a few costs less than running half as many programs.
_REGISTERS = 128
# A split stores twelve bytes for each row. This keeps them under 5% of what it reads.
_MIN_SPLIT_WIDTH = 128
# A program that takes fewer columns than this ends so soon that an idle last round costs little.
_SHORT_WIDTH = 1024
# A program with fewer tiles than this spends much of its time on its closing sums.
_BRIEF_TILES = 4
# The partial results of a channel that one merging tile holds.
MAX_PARTIALS = 4096
# Splits may make up no more of those than this. The rest are for the pixels of large folded planes.
_SPLIT_PARTIALS = 2048
_SECTOR_BYTES = 32


class Tiling(NamedTuple):
    """A tile's shape, and how programs use it. `Tile` and `ChannelSteps` explain the fields."""

    shape: TileShape
    splits: int = 1
    slots: int = 1
    stages: int = 1
    # Whether each program takes one tile, whatever the width.
    single: bool = False
    # Whether the programs of a set form a team, with a member for each split of each turn.
    team: bool = False
    registers: int = _REGISTERS


def whole_tiling(problem: ChannelProblem, target: Target) -> Tiling | None:
    """Return a tiling whose programs take whole sets in one launch, or None if splitting them is faster."""
    threads, across = 2 * MIN_WAVES * target.wave, 8 * problem.vector
    tiling = _whole_candidate(problem, threads, across, target)
    if not problem.interleaved and _count_tiles(problem, tiling) > 1:
        single_pass = _whole_candidate(problem, _MAX_THREADS, across, target)
        if _count_tiles(problem, single_pass) == 1 and _is_small(problem, single_pass, target):
            return single_pass
    if _is_small(problem, tiling, target):
        return tiling
    if (many := _filling_tiling(problem, tiling, across, target)) is not None:
        return many
    # Fewer channels across waste bandwidth, which a small input has to spare.
    narrow = _whole_candidate(problem, threads, 2 * problem.vector, target)
    return narrow if _is_small(problem, narrow, target) else None


def _filling_tiling(problem: ChannelProblem, tiling: Tiling, across: int, target: Target) -> Tiling | None:
    """Resize a whole-set tiling to what its programs read, if there are enough of them to fill the chip."""
    members, programs = problem.members, _count_programs(problem, tiling)
    # Splitting would give these full tiles and wide accesses.
    wasteful = members != pow2(members) if problem.interleaved else fold(problem, target) is not problem
    short = problem.interleaved and problem.width < _MIN_SPLIT_WIDTH
    if programs < target.compute_units or (wasteful and not short):
        return None
    if short or _count_tiles(problem, tiling) == 1:
        return tiling

    read = tiling.shape.rows // tiling.slots * members * problem.width * problem.bytes_read
    threads = next((threads for threads, most in _CACHED_BYTES.items() if read <= most), None)
    if threads is None:
        return None
    sized = _whole_candidate(problem, max(threads, MIN_WAVES * target.wave), across, target)
    if not problem.interleaved and sized.slots < members and -members % sized.slots > members / 8:
        # Fewer rows leave less of the last turn idle: 1.22x a copy against 1.39x for 20 members.
        sized = _whole_candidate(problem, sized.shape.threads // 2, across, target)
    # Programs this long must not leave the chip idle in their last round.
    programs = _count_programs(problem, sized)
    resident = target.compute_units * max(target.registers // (_REGISTERS * sized.shape.threads), 1)
    return None if threads == _MAX_THREADS and -programs % resident > programs / 8 else sized


def team_tilings(problem: ChannelProblem, target: Target) -> list[Tiling]:
    """Return the tilings that give each set a team which can keep it in the cache, the likeliest first.

    These times are an H200's. Small programs hide each other's waits: for groups of 2 MB, four waves take
    1.35x a copy and eight 1.77x. Members that kept one tile in registers took 1.57x or more.
    """
    # An interleaved tile has a few values of many sets, so its team would be the whole grid. And where
    # two launches hand on the residual's gradient, they read no more: 1.42x a copy against 1.50x.
    if problem.interleaved or problem.stores_grad_z:
        return []
    chunks = _CHUNKS // 2 if problem.backward else _CHUNKS
    small = _team_tiling(problem, chunks, _REGISTERS // 2, target)
    large = _team_tiling(problem, 2 * chunks, _REGISTERS, target)
    # Members that must read more crowd the cache, unless there are half as many: 1.33x against 1.49x.
    crowded = small is not None and problem.run > 1 and _member_bytes(problem, small) > 1.5 * _MEMBER_BYTES
    return [each for each in ((large, small) if crowded else (small, large)) if each]


def team_wins(problem: ChannelProblem, team: Tiling, whole: bool, folded: bool) -> bool:
    """Return whether a team beats a program for each set, or folded planes, or else the split launches."""
    if whole:
        large = problem.members * problem.width * problem.bytes_read > _LARGEST_WITHOUT_TEAM
        return large and 2 * _member_bytes(problem, team) >= _MEMBER_BYTES
    return not folded or 2 * problem.run >= problem.vector


def _team_tiling(problem: ChannelProblem, chunks: int, registers: int, target: Target) -> Tiling | None:
    shape = _shape(problem, MIN_WAVES * target.wave, chunks, 1, pow2(problem.members), target)
    turns, tiles = ceil_div(problem.members, shape.rows), ceil_div(problem.width, shape.columns)
    # Each member has a thread to watch it, and the chip holds several teams.
    if not (most := min(target.compute_units, shape.threads) // turns):
        return None
    every = problem.samples.size * problem.channels // problem.members * turns * tiles
    steps = min(_MEMBER_BYTES // _tile_bytes(problem, shape), every // (MIN_WAVES * target.compute_units))
    splits = min(ceil_div(tiles, max(steps, 1)), most)
    team = Tiling(shape, ceil_div(tiles, ceil_div(tiles, splits)), shape.rows, team=True, registers=registers)
    return team if turns * team.splits > 1 and _member_bytes(problem, team) <= 4 * _MEMBER_BYTES else None


def _tile_bytes(problem: ChannelProblem, shape: TileShape) -> int:
    """Return the bytes of a tile that a team reads twice."""
    return shape.rows * shape.columns * (problem.bytes_read if problem.backward else problem.itemsize)


def _member_bytes(problem: ChannelProblem, team: Tiling) -> int:
    return ceil_div(problem.width, team.splits * team.shape.columns) * _tile_bytes(problem, team.shape)


def fold(problem: ChannelProblem, target: Target) -> ChannelProblem:
    """Turn small planes into rows of pixels, if reading plane by plane would waste parts of sectors."""
    folded = problem.folded()
    if folded is None or folded.width < _MIN_SPLIT_WIDTH or folded.spread > MAX_PARTIALS:
        return problem
    plane_bytes = folded.spread * problem.itemsize
    ragged = plane_bytes % _SECTOR_BYTES or plane_bytes < 4 * _SECTOR_BYTES
    # Pixels use up a channel's partial results, which may leave too few splits to fill the chip.
    tiling = split_tiling(folded, target)
    programs = ceil_div(folded.rows.size, tiling.shape.rows) * tiling.splits
    enough = min(0.9 * target.compute_units, folded.rows.size * folded.width / _SERIAL_VALUES)
    return folded if ragged and programs >= enough else problem


def split_tiling(problem: ChannelProblem, target: Target) -> Tiling:
    """Split every row between looping programs that fill the chip."""
    shape = _streaming_shape(problem, target)
    pieces = problem.samples.size * ceil_div(problem.rows.size, shape.rows)
    # Only accesses of four bytes or more can be loaded ahead.
    pipelined = target.async_copy and problem.run * problem.itemsize >= 4
    units = target.compute_units
    # An interleaved program ends with a sum for each of many rows, so few programs are better if
    # they share the chip evenly: 1.67x a copy with two to a compute unit and 1.80x with four, for 13 MB.
    # The same holds where the launch also stores a gradient, as in evaluation: 1.04x a copy against 1.08x.
    stores = problem.backward and problem.norm.use_running_stats
    few = pipelined and (problem.interleaved or stores) and 2 * units % pieces <= 2 * units / 10
    # Without a pipeline, programs of so few tiles would spend more instructions on those sums than on them.
    brief = problem.interleaved and not target.async_copy
    brief &= pieces * problem.width < 4 * units * _BRIEF_TILES * shape.columns and pieces <= 2 * units
    if few or brief:
        splits = 2 * units // pieces
    elif pieces <= 4 * units:
        # Three to a compute unit may divide evenly where four do not.
        splits = (3 if 4 * units % pieces and not 3 * units % pieces else 4) * units // pieces
    else:
        splits = min(fill(4 * units, pieces), problem.width // _SHORT_WIDTH)
    splits = min(splits, most_splits(problem, shape))

    # Few programs need a deeper pipeline to have as many bytes in flight.
    tile_bytes = shape.rows * shape.columns * problem.bytes_read
    deep = few and problem.interleaved and tile_bytes <= 8 * 1024
    ahead = min(3 if deep else 2, target.shared_bytes // 3 // tile_bytes)
    if (
        pipelined
        and problem.spread > 1
        and not problem.norm.use_running_stats
        and shape.threads == MIN_WAVES * target.wave
    ):
        # Folded planes leave a program few tiles, so its closing sums across waves show: 1.76x a copy
        # against 1.84x.
        shape = shape._replace(threads=shape.threads // 2)
    return Tiling(shape, max(splits, 1), stages=ahead + 1 if pipelined else 1)


def most_splits(problem: ChannelProblem, shape: TileShape) -> int:
    """Return how many splits leave each a whole tile, and one merging tile all their results."""
    return min(
        problem.width // max(shape.columns, _MIN_SPLIT_WIDTH), max(_SPLIT_PARTIALS // problem.spread, 1)
    )


def apply_tiling(problem: ChannelProblem, target: Target) -> Tiling:
    """Give each tile a program, for a launch that sums nothing: 1.57x a copy against 1.62x for loops."""
    shape = _streaming_shape(problem, target)
    return Tiling(shape, ceil_div(problem.width, shape.columns), single=True)


def merge_tiling(problem: ChannelProblem, partials: int, target: Target) -> Tiling:
    """Hold each channel's partial results in one row. Blocks go up in fours, so that few are compiled."""
    block = min(pow4(partials), max(pow2(partials), _SPLIT_PARTIALS))
    slots = min(pow2(problem.members), MAX_PARTIALS // block)
    threads = MIN_WAVES * target.wave
    # Latency sets this launch's time, so a program takes no more sets than give each thread a value.
    sets = min(pow2_below(threads / (slots * block)), pow2(problem.channels // problem.members))
    return Tiling(
        TileShape(sets * slots, block, 1, 2 * threads if slots * block > 8 * threads else threads),
        slots=slots,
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
    # Its loops are not pipelined, since loads that go ahead lose their eviction policy, and with it
    # the second read's cache hits: 1.44x a copy against 1.58x for a backward pass.
    return Tiling(shape, slots=min(members, shape.rows))


def _streaming_shape(problem: ChannelProblem, target: Target) -> TileShape:
    """Hold a small tile. Sums across more waves cost more: 1.68x a copy with four, 1.88x with eight."""
    rows = problem.rows.size
    threads, across = MIN_WAVES * target.wave, (4 if problem.mixed else 8) * problem.vector
    # Ragged pixels share a sector between every two blocks of rows: 1.71x a copy against 1.97x for 100
    # channels. And with nothing to sum, longer runs only help: 1.03x a copy against 1.06x for folded
    # planes.
    ragged = rows * problem.itemsize % _SECTOR_BYTES
    if (
        problem.interleaved
        and rows > across
        and (ragged or (problem.norm.use_running_stats and not problem.backward))
    ):
        threads, across = 2 * threads, 2 * across
    return _shape(problem, threads, _CHUNKS // 2 if problem.backward else _CHUNKS, across, pow2(rows), target)


def _shape(
    problem: ChannelProblem, threads: int, chunks: int, across: int, most: int, target: Target
) -> TileShape:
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
    return TileShape(
        rows, block, min(chunks, ceil_div(width, block)), max(rows * block // vector, target.wave)
    )
