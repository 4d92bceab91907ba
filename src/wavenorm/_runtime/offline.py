"""Compiles a plan for a GPU that need not be present, and reads what the compiler made.

Compiled and interpreted kernels cannot share a process, so TRITON_INTERPRET must be off.
"""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from wavenorm._errors import ArgumentError
from wavenorm._layout import VECTOR_BYTES, Spec
from wavenorm._plan import Launch, Plan, Resources
from wavenorm._runtime.kernels import compile_options, interpreting, kernel_arguments, load_kernel
from wavenorm._target import MIN_WAVES, Target, named_target

_MATRIX_INSTRUCTION = r"\b(v_mfma|v_wmma|tcgen05\.mma|wgmma|mma(?=\.sync))"


class _Pointer:
    """As much of a tensor as Triton looks at to specialize a kernel."""

    def __init__(self, spec: Spec) -> None:
        self.dtype = spec.dtype
        self._spec = spec

    def data_ptr(self) -> int:
        return VECTOR_BYTES if self._spec.aligned else self.dtype.itemsize

    def ptr_range(self) -> int:
        return (self._spec.extent + 1) * self.dtype.itemsize


class _AbsentDriver:
    """As much of a driver as Triton needs to compile. Its kernel cache is keyed by the device."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def get_current_device(self) -> str:
        return self._target.name

    def get_current_stream(self, _device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        target = self._target
        arch = target.name if target.backend == "hip" else int(target.name.removeprefix("sm_"))
        return GPUTarget(target.backend, arch, target.wave)


@contextlib.contextmanager
def _pretend(target: Target) -> Iterator[None]:
    driver = triton.runtime.driver
    previous = driver._active
    driver.set_active(_AbsentDriver(target))
    try:
        yield
    finally:
        driver.set_active(previous)


def compile_launch(plan: Plan, launch: Launch, target: Target) -> Any:
    """Compile one launch, specialized as it would be on real tensors."""
    arguments = kernel_arguments(launch, lambda name: _Pointer(plan._buffers.spec(name)))
    with _pretend(target):
        kernel = load_kernel(launch.kernel)
        return kernel.run(*arguments, grid=launch.grid, warmup=True, **compile_options(launch))


def _number(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    if match is None:
        raise RuntimeError(f"the compiler's report holds nothing like {pattern!r}")
    return int(match[1])


def _amd_usage(assembly: str) -> tuple[int, int, int]:
    loads = set(re.findall(r"(?:global|buffer)_load_(\w+)", assembly))
    widths = {"dwordx4": 16, "b128": 16, "dwordx2": 8, "b64": 8, "dword": 4, "b32": 4}
    return (
        _number(r"\.vgpr_count:\s+(\d+)", assembly),
        _number(r"\.private_segment_fixed_size:\s+(\d+)", assembly),
        max((widths.get(load, 2) for load in loads), default=0),
    )


def _nvidia_usage(binary: bytes, ptx: str) -> tuple[int, int, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    loads = re.findall(r"ld\.global\S*?(?:\.v(\d))?\.b(\d+)", ptx)
    copies = re.findall(r"cp\.async\.c\w\.shared\.global.*?\], (0x\w+)", ptx)
    widths = [int(lanes or 1) * int(bits) // 8 for lanes, bits in loads] + [int(size, 16) for size in copies]
    return _number(r"REG:(\d+)", report), _number(r"STACK:(\d+)", report), max(widths, default=0)


def _nvidia_occupancy(registers: int, shared: int, warps: int, target: Target) -> int:
    """Registers come in eights, each program costs 1 KiB more, and a multiprocessor holds 64 warps."""
    by_registers = target.registers // ((registers + -registers % 8) * target.wave * warps)
    programs = min(by_registers, target.shared_bytes // (shared + 1024), 64 // warps, 32)
    return max(programs * warps // MIN_WAVES, 1)


def compile_plan(plan: Plan) -> tuple[Resources, ...]:
    """Compile each launch of a plan and report on it."""
    if plan.reason is not None or plan.target is None:
        raise ArgumentError(f"the plan is not applicable: {plan.reason}")
    if interpreting():
        raise ArgumentError("TRITON_INTERPRET is set, and the interpreter compiles nothing")
    reports, target = [], named_target(plan.target)
    for launch in plan.launches:
        compiled = compile_launch(plan, launch, target)
        shared, assembly = (
            compiled.metadata.shared,
            compiled.asm["amdgcn" if target.backend == "hip" else "ptx"],
        )
        if target.backend == "hip":
            registers, spills, widest = _amd_usage(assembly)
            occupancy = _number(r"; Occupancy: (\d+)", assembly)
        else:
            registers, spills, widest = _nvidia_usage(compiled.asm["cubin"], assembly)
            occupancy = _nvidia_occupancy(registers, shared, launch.num_warps, target)
        matrix = next(iter(re.findall(_MATRIX_INSTRUCTION, assembly)), "")
        reports.append(Resources(launch.kernel, registers, spills, shared, occupancy, widest, matrix))
    return tuple(reports)
