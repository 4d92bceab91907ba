"""The `check` command: run every kernel on this GPU, and judge it against float64."""

import argparse
import dataclasses
import functools
import platform
from collections.abc import Callable, Iterator

import torch

from wavenorm._accuracy import faults
from wavenorm._bench import console, run
from wavenorm._bench.cases import Case
from wavenorm._bench.products import ProductCase
from wavenorm._gemm.capability import multiplies
from wavenorm._layout import dtype_name
from wavenorm._runtime.dispatch import KERNEL_DTYPES
from wavenorm._target import device_target
from wavenorm._tools.samples import SAMPLES, Sample

SUMMARY = "run every kernel on this GPU against float64, and print a verdict for a bug report"
# The float64 copies of so many values take about 2 GB.
_GPU_ELEMENTS = 2**24
# Sizes that fill no tile, in every dtype.
_RAGGED = (
    Case("add_layer", (37, 1237)),
    Case("gated_rms", (259, 131)),
    Case("add_rms_mxfp8", (37, 1248)),
    Case("quantize", (37, 1237)),
    Case("chan_rms", (3, 24, 7, 9)),
    Case("group_silu", (3, 96, 13, 11), channels_last=True),
    Case("batch_relu", (130, 5, 7, 7)),
    Case("batch_eval", (3, 10, 5, 5), channels_last=True),
    ProductCase("gemm_w8", (5, 1100, 70)),
)


def add_arguments(_parser: argparse.ArgumentParser) -> None:
    """The command has no options."""


def main(_options: argparse.Namespace) -> int:
    """Run the command. Return 1 if anything failed, and otherwise 0."""
    device = console.device()
    torch.manual_seed(0)
    # Each line is printed at once, since a fault on the GPU may end the process.
    print(*(f"{name}: {value}" for name, value in _facts(device).items()), sep="\n", flush=True)
    cases, failures = list(_cases(device)), 0
    for number, (name, judge) in enumerate(cases, 1):
        console.announce(f"[{number}/{len(cases)}] {name}")
        try:
            # A plan's first run goes through Triton's launcher, and later ones through wavenorm's own.
            found = judge() or judge()
        except Exception as error:
            found = [f"{type(error).__name__}: {' '.join(str(error).split())[-400:]}"]
        console.announce("")
        if found:
            failures += 1
            print(f"{name}: {'; '.join(found)}", flush=True)
    where = "" if device.type == "cuda" else ", on small shapes in the interpreter. No GPU was checked"
    verdict = "FAILED" if failures else "PASSED"
    print(f"{verdict}: {len(cases) - failures} of {len(cases)} cases are right{where}.")
    return int(bool(failures))


def _facts(device: torch.device) -> dict[str, str]:
    target = device_target(device)
    facts = run.environment(device) | {"python": platform.python_version()}
    if device.type == "cuda":
        facts["runtime"] = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        facts["target"] = f"{target.name}, {target.compute_units} compute units, waves of {target.wave}"
    if target.tuner is not None:
        facts["tuned tilings"] = str(sum(name is not None for name in target.tuner.choices.values()))
    if lacking := [dtype_name(dtype) for dtype in KERNEL_DTYPES if not multiplies(target, dtype)]:
        facts["skipped"] = f"products in {' and '.join(lacking)}, which are left to PyTorch on this GPU"
    return facts


def _cases(device: torch.device) -> Iterator[tuple[str, Callable[[], list[str]]]]:
    elements = _GPU_ELEMENTS if device.type == "cuda" else console.INTERPRETED_ELEMENTS // 16
    ragged = [dataclasses.replace(case, dtype=dtype) for case in _RAGGED for dtype in KERNEL_DTYPES]
    for name, sample in (SAMPLES | {str(case): Sample(case) for case in ragged}).items():
        case = sample.case.shrunk(elements)
        if not isinstance(case, ProductCase):
            yield name, functools.partial(_judge, dataclasses.replace(sample, case=case), device)
        elif multiplies(device_target(device), case.dtype):
            yield name, functools.partial(case.faults, device)


def _judge(sample: Sample, device: torch.device) -> list[str]:
    return faults(*sample.call(device))
