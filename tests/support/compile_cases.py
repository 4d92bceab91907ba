"""Compiles kernels for one target and prints their resources, for test_compiled_code.py.

It is a script because compiled and interpreted kernels cannot share a process.
"""

import dataclasses
import gc
import itertools
import json
import re
import sys
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
import triton

import wavenorm as wn
from support.ptx_shapes import miscompiled_sums
from wavenorm._channelnorm import local_steps, planner
from wavenorm._channelnorm.norm import ChannelNorm
from wavenorm._channelnorm.operands import RUNNING
from wavenorm._cli.bench.cases import Case
from wavenorm._cli.bench.ops import OPS
from wavenorm._cli.samples import SAMPLES
from wavenorm._core.layout import metas_of
from wavenorm._core.target import TARGETS
from wavenorm._gemm import planner as gemm_planner
from wavenorm._gemm.tiles import tilings
from wavenorm._plan import as_plan
from wavenorm._runtime import offline
from wavenorm._runtime.together import compile_together
from wavenorm._verify import candidates
from wavenorm._verify.gemm_samples import plan_traced

# These take every sample. The others are much like one of them, and take the GEMMs and SOME.
EVERY_SAMPLE = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "sm_90")
SOME = ("narrow", "every fusion", "strided", "quantized e4m3fn", "channels single-pass")
SOME += ("channels-last reduce-merge-apply",)


def meta(*shape, dtype=torch.bfloat16):
    return empty(*shape, dtype=dtype).requires_grad_()


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def bench_case(op, shape, last):
    case = Case(op, shape, last)
    return OPS[op].function, (), case.tensors("meta") | case.options()


def only_merges(launch):
    if launch.kernel == "gemm":
        return not launch._arguments["TILE"].runs_mainloop
    return launch.kernel.startswith("channel") and launch._arguments["tensors"].input is None


def converts(plan, launch, target):
    """Return whether a kernel converts to fp8 straight from float32, with one rounding."""
    assembly = offline.compile_launch(launch, plan._buffers, target).asm[
        "amdgcn" if target.backend == "hip" else "ptx"
    ]
    return bool(re.search(r"v_cvt(_scalef32)?_pk_fp8_f32|cvt\.rn\.satfinite\.e4m3x2\.f32", assembly))


def waits_first(plan, launch, target):
    """Return whether a launch that starts early waits for the one before before it touches memory."""
    if not launch._arguments["PDL"].waits:
        return True
    before, wait, _ = (
        offline.compile_launch(launch, plan._buffers, target).asm["ptx"].partition("griddepcontrol.wait")
    )
    # The launch before a team only clears its slots.
    in_team = getattr(launch._arguments["tensors"], "slots", None) is not None
    return bool(wait) and not re.search(r"atom\.|volatile" if in_team else r"(ld|st|shared)\.global", before)


def plans(target):
    every = target.name in EVERY_SAMPLE
    names = [name for name in SAMPLES if every or name in SOME or name.split()[0] == "GEMM"]
    found = {name: SAMPLES[name].plan(target) for name in names}
    for name in ["int8", *[each for each in target.dots if each.startswith("float8_e4")]]:
        input = wn.quantize(meta(256, 4096), wn.Quant(getattr(torch, name)))
        weight = input.data.new_empty(4096, 4096)
        found[f"GEMM of {name}"] = wn.plan(wn.linear, input, weight, target=target.name)
    return found | shared_by_ranks(target)


def shared_by_ranks(target):
    """Plan the two merges that only SyncBatchNorm has."""
    norm = ChannelNorm(True, None, False, 1e-5, None, torch.bfloat16, torch.preserve_format)
    shares = {"input": meta(8, 64, 3, dtype=torch.float32), **dict.fromkeys(RUNNING, meta(64))}
    steps = {
        "ranks share": local_steps.SHARE.as_pass(norm, metas_of({"input": meta(32, 64, 56, 56)})),
        "ranks merge": local_steps.MERGE.as_pass(norm._replace(momentum=0.1), metas_of(shares)),
    }
    return {name: as_plan(each.schedule(target)) for name, each in steps.items()}


def formulas(target):
    """Return whether an epilogue is compiled although it takes the types that a prologue does."""
    input, weight = (empty(size, 32, dtype=torch.float32) for size in (16, 64))
    plan = wn.plan(wn.linear, input, weight, activation="sigmoid", target=target.name)
    return "exp2" in offline.compile_launch(plan.launches[-1], plan._buffers, target).asm["ttir"]


def kernel_names(target):
    """Return the compiled name and the PTX entry of some kernels of each family."""
    rows, image = empty(8, 64), empty(2, 8, 4, 4)
    plans = [
        wn.plan(wn.add_rms_norm, rows, rows, 64, activation="silu", target=target.name),
        wn.plan(wn.layer_norm, rows, 64, gate=rows, gate_first=True, target=target.name),
        wn.plan(wn.group_norm, image, 2, activation="relu", target=target.name),
        wn.plan(wn.linear, rows, rows, empty(8), activation="gelu", target=target.name),
    ]
    kernels = [
        offline.compile_launch(each, plan._buffers, target) for plan in plans for each in plan.launches
    ]
    return {each.name: re.search(r"\.entry (\w+)", each.asm["ptx"])[1] for each in kernels}


def together(target):
    """Return the kernels that each of some calls of `compile_together` compiles."""
    names, filters = [], [*warnings.filters]
    triton.knobs.compilation.listener = lambda *, metadata, **_: names[-1].append(metadata["name"])
    first, other = (
        wn.plan(name, meta(64, 32), 32, target=target.name) for name in ("rms_norm", "layer_norm")
    )
    calls = [(first, first.backward), (first, other), (first.backward, other)]
    with offline._pretend(target):
        for plan, expected in calls:
            names.append([])
            compile_together([plan._schedule()], lambda expected=expected: [expected._schedule()])
        names.append([])
        with mock.patch.object(triton.compiler.ASTSource, "make_ir", side_effect=OSError("the disk is full")):
            compile_together([other._schedule()])
        offline.compile_launch(other.launches[0], other._buffers, target)
    assert warnings.filters == filters
    return [sorted(each) for each in names]


def weightless_rows(target):
    """Return the spills of backward passes that store only one sum for each segment."""
    rows = meta(64, 2**20), meta(4, 300002), meta(4, 2**21 + 8, dtype=torch.float32)
    plans = [wn.plan(wn.rms_norm, each, each.shape[1], target=target.name).backward for each in rows]
    return [plan.compile()[0].spills for plan in plans]


def heavy_gemms(target):
    """Return the spills of GEMMs whose operands are unaligned or widened, or whose epilogues read much."""
    input, odd, int8 = empty(4096, 1024), empty(4096, 1001), empty(4096, 1001, dtype=torch.int8)
    calls = (odd, odd), (odd, int8), (wn.quantize(odd, wn.Quant(torch.int8)), int8)
    plans = [wn.plan(wn.linear, *each, target=target.name) for each in calls]
    tensors = input, input, *(empty(4096, 4096) for _ in range(3))
    plans.append(plan_traced(lambda x, w, a, b, c: F.linear(x, w) * a + b * c, tensors, target))
    tensors = input, *(empty(4096, 1024, dtype=torch.int8) for _ in range(2))
    # The autotuner compiles every tiling, and here the last is the deepest.
    with mock.patch.object(gemm_planner, "tilings", lambda *given, **more: tilings(*given, **more)[-1:]):
        plans.append(
            plan_traced(
                lambda x, a, b: F.linear(x, a.to(x.dtype)) * F.linear(x, b.to(x.dtype)), tensors, target
            )
        )
    return [each.spills for plan in plans for each in plan.compile()]


def broadcast_gemms(target):
    """Return the shared memory of GEMMs whose operands are multiplied by vectors or by groups' scales."""
    input, weight, int8 = empty(16, 4096), empty(256, 4096), empty(256, 32, 128, dtype=torch.int8)

    def grouped(input, int8, scales):
        return F.linear(input, (int8.to(scales.dtype) * scales.T[..., None]).view(256, 4096).bfloat16())

    gemms = [
        (
            lambda x, w, gain: F.linear((x * gain).bfloat16(), w),
            input,
            weight,
            empty(4096, dtype=torch.float32),
        ),
        (lambda x, w, gain: F.linear(x, w * gain), input, weight, empty(4096)),
        (grouped, input, int8, empty(32, 256, dtype=torch.float32)),
        (grouped, empty(64, 4096), int8, empty(32, 256)),
    ]
    plans = [plan_traced(function, tensors, target) for function, *tensors in gemms]
    return [plan.compile()[0].shared_bytes for plan in plans]


def register_operands(target):
    """Return for each GEMM whether Hopper's instruction reads registers, and whether each step waits."""
    input, int8 = empty(2048, 1024), empty(1024, 1024, dtype=torch.int8)
    transposed = wn.quantize(input, wn.Quant(torch.int8))
    transposed = dataclasses.replace(transposed, data=empty(1024, 2048, dtype=torch.int8).T)
    gemms = {
        "plain": (input, empty(1024, 1024)),
        "transposed": (empty(1024, 2048).T, empty(1024, 1024)),
        "broadcast": (empty(2048, 1).expand(2048, 1024), empty(1024, 1024)),
        "int8 weights": (input, int8),
        "int8 weights, few rows": (input[:64], int8),
        "transposed int8": (transposed, int8),
    }
    plans = {name: wn.plan(wn.linear, *each, target=target.name) for name, each in gemms.items()}
    plans["with RMSNorm"] = plan_traced(
        lambda x, w: F.linear(F.rms_norm(x, (1024,)), w), gemms["plain"], target
    )
    found = {}
    for name, plan in plans.items():
        ptx = offline.compile_launch(plan.launches[0], plan._buffers, target).asm["ptx"]
        reads = bool(re.search(r"wgmma\.mma_async\S+ \{[^}]*\}, \{", ptx))
        found[name] = {"reads_registers": reads, "waits": "aligned 0; // %r" in ptx}
    return found


def resources(target):
    found = {}
    for name, plan in plans(target).items():
        found[name] = [
            dataclasses.asdict(each)
            | {"merges": only_merges(launch), "converts": converts(way, launch, target)}
            | {"waits_first": waits_first(way, launch, target)}
            | {
                "miscompiled": miscompiled_sums(
                    offline.compile_launch(launch, way._buffers, target).asm.get("ptx", "")
                )
            }
            for way in filter(None, (plan, plan.backward))
            for launch, each in zip(way.launches, way.compile(), strict=True)
        ]
    return found


def shifted_products(target):
    """Name the channel norms' passes, at each alignment, whose PTX has what ptxas miscompiles."""
    passes = [each for each in candidates.few(wide=True) if each.planner is planner.plan_backward]
    assert passes
    found = []
    for each, teams in itertools.product(passes, (True, False)):
        schedule = each.schedule(dataclasses.replace(target, teams=teams))
        launch = next(launch for launch in schedule.launches if launch.kernel == "channel_backward")
        if miscompiled_sums(offline.compile_launch(launch, schedule.buffers, target).asm["ptx"]):
            found.append(str(each.inputs["input"]))
    return found


def reshaped_tiles(target):
    """Count the times that small GroupNorms' tiles take the layout of their sums over each group."""
    input, vector = meta(8, 16, 38, 25), meta(16)
    found = []
    for options in ({"input_bias": vector}, {"out_dtype": torch.float32}):
        plan = wn.plan(wn.group_norm, input, 4, vector, vector, target=target.name, **options)
        for way in (plan, plan.backward):
            code = offline.compile_launch(way.launches[0], way._buffers, target).asm["ttgir"]
            found.append(len(re.findall(r"tensor<(256x\d+|\d+x256)x\w+, #linear", code)))
    return found


def count_kernels(calls, target):
    hashes = {}
    for function, args, kwargs in calls:
        plan = wn.plan(function, *args, target=target.name, **kwargs)
        for way in (plan, plan.backward):
            for launch in way.launches:
                hashes.setdefault(launch.kernel, set()).add(
                    offline.compile_launch(launch, way._buffers, target).hash
                )
    return {kernel: len(found) for kernel, found in hashes.items()}


def lengths(target):
    """Count the kernels that 200 sequence lengths need, by name."""
    return count_kernels(
        [(wn.rms_norm, (meta(1, length, 32, 128), 128, meta(128)), {}) for length in range(1, 201)], target
    )


def images(target):
    """Count those that 200 sizes of image and batch need."""
    shapes = [(batch, 128, side, 128) for batch in range(1, 9) for side in range(64, 264, 8)]
    return count_kernels([bench_case("group_silu", shape, True) for shape in shapes], target)


if __name__ == "__main__":
    # Collections would take a tenth of the time.
    gc.disable()
    print(json.dumps(globals()[sys.argv[1]](TARGETS[sys.argv[2]])))
