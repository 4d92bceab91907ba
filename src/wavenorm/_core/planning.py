"""What every planner needs: tile shapes, scratch tensors, sums of partial results, and the grid's limit."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from wavenorm._core.integers import ceil_div
from wavenorm._core.layout import TensorMeta, dense
from wavenorm._core.policies import with_policies
from wavenorm._core.schedule import Buffers, Launch, Schedule, copy_of, redirected, with_arguments
from wavenorm._core.target import MIN_WAVES, Target
from wavenorm._kernels.arguments import Partials, Pdl, TensorRef

# Where the members of teams publish their partial results.
SLOTS = TensorRef("slots", (), (), (), ())


class TileShape(NamedTuple):
    """A tile of `chunks` blocks of `rows` by `block` values, and the threads that hold it."""

    rows: int
    block: int
    chunks: int
    threads: int

    @property
    def columns(self) -> int:
        """The columns that the tile holds."""
        return self.block * self.chunks

    @property
    def per_thread(self) -> float:
        """The values that each thread holds."""
        return self.rows * self.columns / self.threads

    def thread_variants(self, wave: int, most: int) -> dict[str, "TileShape"]:
        """Return it with half and twice the threads, where they fit, by the names that tuning stores."""
        limit = max(self.threads, min(most, self.rows * self.block))
        counts = [count for count in (self.threads // 2, 2 * self.threads) if wave <= count <= limit]
        return {f"threads={count}": self._replace(threads=count) for count in counts}

    @property
    def team_name(self) -> str:
        """The name that tuning stores for a team with this tile."""
        return f"team, threads={self.threads}, chunks={self.chunks}"


class Sum(NamedTuple):
    """`programs * per_program + fixed` partial results of `size` values each, and the total's stride."""

    size: int
    per_program: int = 0
    fixed: int = 0
    stride: int = 1

    def depth(self, programs: int) -> int:
        """Return the number of partial results."""
        return programs * self.per_program + self.fixed


def fill(resident: int, pieces: int) -> int:
    """Return how many programs each of `pieces` gets, on a chip that holds `resident` at once.

    They make the fewest rounds that keep nine tenths of the chip busy.
    """
    rounds = next((n for n in (1, 2, 3) if n * resident % pieces <= n * resident / 10), 4)
    return rounds * resident // pieces


def partial(name: str) -> str:
    """Name the scratch tensor whose sum is the tensor `name`."""
    return f"partial_{name}"


def floats(count: int, like: TensorMeta) -> TensorMeta:
    """Describe a scratch tensor on another's device."""
    return dense((count,), torch.float32, like.device)


def kernel_name(kernel: str, *words: str | None) -> str:
    """Return the name that a profile shows, with a norm, its fusions and a regime appended."""
    return "_".join([kernel, *(word for word in words if word and word not in ("input", "weight", "bias"))])


def sum_launch(sums: Mapping[str, Sum], programs: int, target: Target) -> Launch:
    """Sum each name's partial results into the tensor of that name."""
    refs, arrays, blocks = [], [], 0
    # Triton compiles a kernel for each class of an array's counts, but not of `programs`.
    common = math.gcd(*(each.per_program for each in sums.values())) or 1
    threads = MIN_WAVES * target.wave
    for name, each in sums.items():
        # Latency sets this kernel's time, so each thread loads its share at once.
        across = 1 if each.size == 1 else 16
        tile = (8, 4 * threads) if each.depth(programs) <= 32 else (32 * threads // across, across)
        unit = 1 if each.size % 4 else 4
        refs += [
            TensorRef(pointer, (each.size,), (step,), (unit,), (1,))
            for pointer, step in ((partial(name), 1), (name, each.stride))
        ]
        arrays.append(Partials(each.per_program // common, each.fixed, *tile))
        blocks = max(blocks, ceil_div(each.size, tile[1]))
    arguments = {"tensors": tuple(refs), "arrays": tuple(arrays), "programs": programs * common}
    module, options = "wavenorm._kernels.sum_partials", register_limit(128, target)
    return Launch("sum_partials", (blocks, len(sums)), MIN_WAVES, tile, module, arguments, options)


def team_slots(count: int, like: TensorMeta, target: Target) -> tuple[TensorMeta, Launch]:
    """Return the scratch tensor that `SLOTS` addresses, and an empty sum that clears it."""
    # One kernel then clears any count.
    count += -count % 16
    clear = redirected(sum_launch({"slots": Sum(count)}, 0, target), partial("slots"), "slots")
    # A team reads its input before it waits, so everything earlier must be done when this starts.
    return dense((count,), torch.int64, like.device), dataclasses.replace(clear, _early=False)


def register_limit(registers: int, target: Target) -> dict[str, int]:
    """Return launch options that give a thread that many registers.

    Without a limit, NVIDIA's assembler may spill to reach an occupancy that a grid never uses.
    """
    return {"maxnreg": registers} if target.backend == "cuda" else {}


def _room(launch: Launch, target: Target) -> dict[str, int]:
    """Let one or two programs have all their compute unit's registers. Blackwell's assembler would spill."""
    programs = ceil_div(math.prod(launch.grid), target.compute_units)
    registers = target.thread_registers(programs * launch.num_warps * target.wave)
    roomy = programs == 1 or (programs == 2 and registers >= 128)
    return register_limit(registers, target) if roomy and target.name == "sm_100" else {}


def finish(target: Target, launches: Sequence[Launch], buffers: Buffers) -> Schedule:
    """Return launches that read any copies and overlap where they can, or refuse a grid that is too large."""
    waits = [*(target.has_pdl and launch._early for launch in launches), False]
    finished = []
    for index, launch in enumerate(with_policies(launches, buffers, target)):
        if launch.grid[0] > (limit := target.max_programs(launch.num_warps)):
            reason = f"{launch.kernel} needs {launch.grid[0]:,} programs, and {target.name} takes {limit:,}"
            return Schedule(target.name, reason=reason)
        for name in buffers.copies:
            launch = redirected(launch, name, copy_of(name))
        options = {
            **_room(launch, target),
            **launch._options,
            **({"launch_pdl": True} if waits[index] else {}),
        }
        launch = with_arguments(launch, PDL=Pdl(waits[index], launches_dependents=waits[index + 1]))
        finished.append(dataclasses.replace(launch, _options=options))
    return Schedule(target.name, buffers, tuple(finished))
