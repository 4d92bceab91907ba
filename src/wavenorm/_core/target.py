"""Hardware facts: one table, and the rule for a GPU that is not in it."""

import dataclasses
import functools
import os
import re
from typing import Any

import torch

from wavenorm._core.errors import ArgumentError
from wavenorm._tuning.tuner import Tuner

MAX_BLOCK_THREADS = 1024
THREAD_REGISTERS = 255
# One wave for each scheduler of a compute unit.
MIN_WAVES = 4


@dataclasses.dataclass(frozen=True)
class Target:
    """A GPU as the planners see it. Memory and registers are those of one compute unit."""

    name: str
    wave: int
    compute_units: int
    shared_bytes: int
    registers: int
    # Whether loads can land in shared memory unattended, so that deep pipelines cost no registers.
    async_copy: bool
    # The fp8 formats that Triton converts to with one instruction. sm_89's way rounds twice.
    fp8: tuple[str, ...] = ()
    # Whether it rounds to bfloat16 with one instruction.
    converts_bfloat16: bool = False
    # Whether a launch can start before the previous one ends, and wait for it on the chip.
    has_pdl: bool = False
    # The dtypes that have matrix instructions, and "tf32".
    dots: tuple[str, ...] = ("float16",)
    # Whether Triton, from 3.9 on, pipelines a GEMM's loads straight into AMD's shared memory.
    direct_to_lds: bool = False
    # The most that one of NVIDIA's multiprocessors holds.
    resident_warps: int = 64
    # The memory's speed for each compute unit, as a multiple of the H100's. Less counts as 1.
    bandwidth: float = 1.0
    # Whether the tile rules use teams. Where they do not, `wavenorm tune` still tries them.
    teams: bool = False
    # How often a member of a team polls for the others' results, before it computes them itself.
    patience: int = 256
    # A present GPU's measured choices of tilings.
    tuner: Tuner | None = dataclasses.field(default=None, compare=False, repr=False)

    def but(self, name: str, compute_units: int, **fields: Any) -> "Target":
        """Return another GPU that is otherwise like this one."""
        return dataclasses.replace(self, name=name, compute_units=compute_units, **fields)

    @property
    def backend(self) -> str:
        """Triton's name for the vendor."""
        return "hip" if self.name.startswith("gfx") else "cuda"

    def thread_registers(self, threads: int) -> int:
        """Return the most registers that each thread of a program of that size can have."""
        return min(self.registers // threads, THREAD_REGISTERS)

    def max_programs(self, warps: int) -> int:
        """Return the largest grid. HIP counts it in threads, CUDA in blocks."""
        return (2**32 - 1) // (warps * self.wave) if self.backend == "hip" else 2**31 - 1


_KIB = 1024
# In bytes a second.
_H100_UNIT_RATE = 3.35e12 / 132
_OCP_FP8, _FNUZ = ("float8_e4m3fn", "float8_e5m2"), ("float8_e4m3fnuz",)
_DOTS = ("float16", "bfloat16", "int8")
_CDNA_DOTS, _AMPERE_DOTS = (*_DOTS, "float32"), (*_DOTS, "tf32")
_MI210 = Target("gfx90a", 64, 104, 64 * _KIB, 131072, False, dots=_CDNA_DOTS)
_MI350 = _MI210.but("gfx950", 256, shared_bytes=160 * _KIB, converts_bfloat16=True, direct_to_lds=True)
_RDNA3 = Target("gfx1100", 32, 96, 64 * _KIB, 98304, False, dots=_DOTS)
_RDNA4 = _RDNA3.but("gfx1201", 64, dots=_DOTS + _OCP_FP8)
_A100 = Target(
    "sm_80", 32, 108, 164 * _KIB, 65536, True, converts_bfloat16=True, dots=_AMPERE_DOTS, teams=True
)
_RTX3090 = _A100.but("sm_86", 82, shared_bytes=100 * _KIB, resident_warps=48)
_RTX4090 = _RTX3090.but("sm_89", 128, dots=_AMPERE_DOTS + _OCP_FP8)
_H100 = _A100.but("sm_90", 132, shared_bytes=228 * _KIB, fp8=_OCP_FP8, has_pdl=True, dots=_RTX4090.dots)
# Each has the compute units of its card in docs/hardware.md. A present GPU reports its own.
TARGETS = {
    target.name: target
    for target in (
        _MI210,
        _MI210.but("gfx942", 304, fp8=_FNUZ, dots=(*_CDNA_DOTS, "tf32", *_FNUZ)),
        dataclasses.replace(_MI350, fp8=_OCP_FP8, dots=_CDNA_DOTS + _OCP_FP8),
        _RDNA3,
        _RDNA3.but("gfx1101", 60),
        _RDNA3.but("gfx1151", 40),
        _RDNA4.but("gfx1200", 32),
        _RDNA4,
        _A100,
        _RTX3090,
        _RTX4090,
        _H100,
        _H100.but("sm_100", 148),
        _RTX4090.but("sm_120", 170, fp8=_OCP_FP8, has_pdl=True),
    )
}

# The interpreter runs an H100's tiles. With few compute units, small inputs reach the same loops.
# It runs one program at a time, so waiting is of no use.
INTERPRETER = dataclasses.replace(TARGETS["sm_90"], compute_units=2, patience=0)


def named_target(name: str) -> Target:
    """Return the target for a name such as "sm_90" or "gfx942:sramecc+:xnack-".

    A GPU that is not listed gets its family's wave size, and resources that every member has.
    """
    if not isinstance(name, str):
        raise TypeError(f"target must be a string such as 'sm_90' or 'gfx942', but got {name!r}")
    name = name.partition(":")[0]
    if name in TARGETS:
        return TARGETS[name]
    if re.fullmatch(r"sm_([5-9]|1\d)\d", name):
        number = int(name[3:])
        if number < 80:
            return Target(name, 32, 64, 64 * _KIB, 65536, False)
        return (_H100 if number >= 90 else _A100).but(name, 64, shared_bytes=64 * _KIB)
    if re.fullmatch(r"gfx(9|1\d)[0-9a-f]{2}", name):
        # CDNA has MFMA, and RDNA has WMMA from its third generation on.
        dots = _DOTS if re.match(r"gfx(908|9[4-9]|1[1-9])", name) else Target.dots
        wave = 64 if name.startswith("gfx9") else 32
        return Target(name, wave, 64, 64 * _KIB, 65536, False, dots=dots, direct_to_lds=name == "gfx1250")
    raise ArgumentError(f"target must name a GPU, such as {', '.join(TARGETS)}, but got {name!r}")


@functools.cache
def device_target(device: torch.device) -> Target:
    """Return the target for a device, with the counts that its driver reports."""
    if device.type == "cpu":
        return INTERPRETER
    gpu = torch.cuda.get_device_properties(device)
    listed = named_target(gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}")
    # On RDNA, HIP counts pairs of compute units unless this variable turns their pairing off.
    paired = re.match("gfx1[01]|gfx120", listed.name) and os.environ.get("GPU_ENABLE_WGP_MODE") != "0"
    # The clock is in kHz, and memory moves on both of its edges.
    rate = 0 if torch.version.hip else gpu.memory_clock_rate * 2e3 * gpu.memory_bus_width / 8
    return dataclasses.replace(
        listed,
        bandwidth=max(round(rate / gpu.multi_processor_count / _H100_UNIT_RATE, 2), 1.0),
        # ROCm gives several GPUs one name, and so does every driver to the partitions of one.
        tuner=Tuner(f"{gpu.name}, {listed.name}, {gpu.multi_processor_count} compute units"),
        wave=gpu.warp_size,
        compute_units=gpu.multi_processor_count * (2 if paired else 1),
        # HIP may report a whole multiprocessor group's memory here, which one block cannot use.
        shared_bytes=listed.shared_bytes if torch.version.hip else gpu.shared_memory_per_multiprocessor,
    )
