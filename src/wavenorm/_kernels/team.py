"""How the programs of a *team* share partial results within one launch, while their tiles stay on chip.

A team is a run of programs with a 64-bit slot each, which an earlier launch has cleared. Every member runs

    state = join(...)
    while state.member >= 0:
        state = exchange(state, slots, <two floats from the tile of state.member>)

Usually that is one round, on its own tile. Nothing says that a team is resident together, so a member
that has waited too long takes further rounds: one for each tile that is missing, and its own again last.
Every round is the same machine code, so a result has the same bits whichever program computed it.

Relaxed atomics are enough, since a slot is both the flag and all of the data. The first result in a slot
stands. A member may overwrite its tile, but only once it has read its own slot as full. So a helper that read
overwritten values has lost to another result. Both programs' stores depend on what they loaded, and no GPU
lets such a pair of stores come before both loads.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from wavenorm._kernels.arguments import TensorRef
from wavenorm._kernels.pdl import wait_for_previous

# Zero marks an empty slot, so a pair of zeros is stored with one of them negative.
_ZEROS = tl.constexpr(2**31)


class Exchange(NamedTuple):
    """One member's view of its team."""

    first_slot: Any
    own: Any
    # Whose tile the next round takes. It is negative once every result is in, and the last tile was `own`.
    member: Any
    words: Any
    # The polls that are left before this member helps out.
    patience: Any


@triton.jit
def join(size: tl.tensor, skipped: tl.tensor, patience: tl.tensor, TILE: tl.constexpr) -> Exchange:
    """Start an exchange. The grid's slots for it follow `skipped` others."""
    own = tl.program_id(0) % size
    words = tl.where(tl.arange(0, TILE.segment_slots) < size, 0, tl.cast(_ZEROS, tl.int64))
    return Exchange(skipped + tl.program_id(0) - own, own, own, words, patience)


@triton.jit
def _poll(slots: TensorRef, index: tl.tensor, empty: tl.tensor) -> tl.tensor:
    if slots.policy.POLLS_BY_ATOMIC:
        words = tl.atomic_or(slots.pointer + index, 0, empty, sem="relaxed", scope="gpu")
    else:
        words = tl.load(slots.pointer + index, empty, volatile=True)
    return words


@triton.jit
def exchange(
    state: Exchange, slots: TensorRef, pair: tl.tuple, TILE: tl.constexpr, PDL: tl.constexpr
) -> Exchange:
    """Publish two scalars for `state.member`, poll for the others', and say whose tile is next."""
    # The previous launch only clears the slots, so a member loads its tile while that runs.
    wait_for_previous(PDL)
    # Each thread watches one slot. Warps that read the same slot at different times could part ways here.
    SLOTS: tl.constexpr = TILE.segment_slots
    slot = tl.arange(0, SLOTS)
    high, low = [tl.cast(each, tl.float32).to(tl.uint32, bitcast=True).to(tl.int64) for each in pair]
    word = high << 32 | low
    word = tl.where(word == 0, tl.cast(_ZEROS, tl.int64), word)
    own_slot = slots.pointer + state.first_slot + state.member
    tl.atomic_cas(own_slot, tl.cast(0, tl.int64), word, sem="relaxed", scope="gpu")

    words, patience = state.words, state.patience
    # The nearest empty slot, in XOR distance, by which neighbouring helpers pick different tiles.
    gap = tl.cast(0, tl.int32)
    waiting = tl.cast(True, tl.int1)
    while waiting:
        words = tl.where(words == 0, _poll(slots, state.first_slot + slot, words == 0), words)
        gap = tl.min(tl.where(words == 0, slot ^ state.own, SLOTS))
        patience -= 1
        waiting = (gap < SLOTS) & (patience > 0)
    done = (gap == SLOTS) & (state.member == state.own)
    member = tl.where(done, -1, state.own ^ gap % SLOTS)
    return Exchange(state.first_slot, state.own, member, words, patience)


@triton.jit
def shared(state: Exchange) -> tl.tuple:
    """Return every member's first scalar and every member's second, each followed by zeros."""
    return [half.to(tl.int32).to(tl.float32, bitcast=True) for half in (state.words >> 32, state.words)]
