"""The launcher, and the repairs to the interpreter."""

import types

import pytest
import torch
import triton
import triton.language as tl
from support import BF16, DEVICE, F16, F32, ON_GPU, randn

import wavenorm as wn
from wavenorm._runtime import launch


class Launcher:
    """Stands in for Triton 3.6's: a Python wrapper around a `launch` function."""

    profile_scratch_size = 0

    def __init__(self, source, calls):
        self.launch = lambda *arguments: calls.append(arguments)

    def __call__(self, x, y, z, stream, function, metadata, _, enter, leave, *arguments):
        self.launch("extra", x, y, z, stream, function, *self.pack(arguments))

    def pack(self, arguments):
        return arguments


class NestingLauncher(Launcher):
    """From 3.7 on, a kernel's arguments travel as one tuple."""

    def pack(self, arguments):
        return [arguments]


class ChangedLauncher(Launcher):
    def __call__(self, grid, arguments):
        raise AssertionError("this is never reached")


class Compiled:
    def __init__(self, launcher, arguments):
        def kind(value):
            if isinstance(value, tuple):
                return tuple(map(kind, value))
            return "*fp32" if isinstance(value, torch.Tensor) else "constexpr"

        self.src = types.SimpleNamespace(signature={name: kind(each) for name, each in arguments.items()})
        self.metadata, self.function, self.packed_metadata = [], 7, ()
        self.run = launcher(self.src, self.metadata)


def run_three_times(monkeypatch, compile):
    """Return each run's pointers, and what each ordinary launch compiled."""

    def record(num_warps, enable_fp_fusion, maxnreg=None, launch_pdl=False, **arguments):
        compiled.append(compile(arguments))
        return compiled[-1]

    compiled = []
    kernel = {(1,): record}
    monkeypatch.setattr(launch, "load_kernel", lambda name: kernel)
    executable = launch.Executable(wn.plan(wn.rms_norm, randn(2, 64), 64)._schedule(), randn(1).device)
    runs = [executable.run({"input": randn(2, 64)}) for _ in range(3)]
    pointers = [(run["input"].data_ptr(), run["output"].data_ptr()) for run in runs]
    return pointers, compiled


@pytest.mark.parametrize("launcher", [Launcher, NestingLauncher])
def test_later_launches_pass_raw_pointers(monkeypatch, launcher):
    pointers, (compiled,) = run_three_times(monkeypatch, lambda arguments: Compiled(launcher, arguments))
    calls = compiled.metadata
    assert [(*call[:4], call[5]) for call in calls] == [("extra", 1, 1, 1, 7)] * 2
    assert [call[6] if launcher is NestingLauncher else call[6:] for call in calls] == pointers[1:]


@pytest.mark.parametrize(
    "compile",
    [
        lambda arguments: None,
        lambda arguments: object(),
        lambda arguments: Compiled(ChangedLauncher, arguments),
    ],
    ids=["no kernel", "other attributes", "other arguments"],
)
def test_changed_internals_fall_back_to_the_ordinary_launch(monkeypatch, compile):
    assert len(run_three_times(monkeypatch, compile)[1]) == 3


@pytest.mark.gpu
def test_this_triton_launches_directly_with_the_same_result():
    input = randn(5, 64)
    executable = launch.Executable(wn.plan(wn.rms_norm, input, 64)._schedule(), randn(1).device)
    first, second = (executable.run({"input": input})["output"] for _ in range(2))
    assert executable._launchers[0].run.__module__ == "wavenorm._runtime.direct"
    assert torch.equal(first, second)


@triton.jit
def _cast(source, destination, count, BLOCK: tl.constexpr):
    for first in range(0, count, BLOCK):
        index = first + tl.arange(0, BLOCK)
        tl.store(destination + index, tl.load(source + index).to(destination.dtype.element_ty))


@triton.jit
def _multiply_add(a, b, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(a + index, tl.load(a + index) * tl.load(b + index) + 0.3)


@triton.jit
def _fill_first_row(rows, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    tl.store(rows + row * BLOCK + tl.arange(0, BLOCK), 1.0, mask=row < 1)


@pytest.mark.skipif(ON_GPU, reason="tests the interpreter")
class TestInterpreter:
    @pytest.fixture(autouse=True)
    def _repaired(self):
        from wavenorm._runtime import interpreter

        interpreter.repair()

    @pytest.mark.parametrize("dtype", [BF16, F16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
    def test_casts_match_torch_bit_for_bit(self, dtype):
        # Every bfloat16 value, and each of those moved to a tie and just past it.
        bits = torch.arange(2**16, dtype=torch.int32) << 16
        source = torch.cat([bits, bits | 0x8000, bits | 0x8001]).view(F32)
        source = torch.where(source.abs() <= torch.finfo(dtype).max, source, 0)
        narrow, wide = torch.empty_like(source, dtype=dtype), torch.empty_like(source)
        _cast[(1,)](source, narrow, len(source), 2**16)
        _cast[(1,)](narrow, wide, len(source), 2**16)
        assert torch.equal(wide, source.to(dtype).float())

    def test_integers_convert_to_bfloat16(self):
        source = torch.arange(-128, 128, device=DEVICE).to(torch.int8)
        destination = torch.empty_like(source, dtype=BF16)
        _cast[(1,)](source, destination, 256, 256)
        assert torch.equal(destination, source.to(BF16))

    def test_a_comparison_of_scalars_is_a_mask(self):
        rows = torch.zeros(2, 4)
        _fill_first_row[(2,)](rows, 4)
        assert rows.tolist() == [[1] * 4, [0] * 4]

    def test_bfloat16_arithmetic(self):
        a, b = randn(256, dtype=BF16), randn(256, dtype=BF16)
        expected = a * b + torch.tensor(0.3, dtype=BF16)
        _multiply_add[(1,)](a, b, 256)
        assert torch.equal(a, expected)
