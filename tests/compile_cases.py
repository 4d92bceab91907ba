"""Compiles kernels for one target and prints their resources, for test_compile.py.

It is a script because compiled and interpreted kernels cannot share a process.
"""

import dataclasses
import json
import re
import sys

import torch

import wavenorm as wn
from wavenorm._bench.cases import OPS, Case
from wavenorm._runtime import offline
from wavenorm._target import TARGETS


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


def layer(rows, width, *pixels, dtype=torch.bfloat16):
    arguments = (
        meta(rows, width, *pixels, dtype=dtype),
        width,
        meta(width, dtype=dtype),
        meta(width, dtype=dtype),
    )
    return wn.layer_norm, arguments, {"dim": 1}


def fused(rows, width):
    arguments = (meta(rows, width), meta(rows, width, dtype=torch.float32), width, meta(width), meta(width))
    options = {
        "input_bias": meta(width),
        "activation": "gelu",
        "weight_offset": 1.0,
        "round_before_weight": True,
    }
    return wn.add_layer_norm, arguments, options


def bench_case(op, shape, last=False, **others):
    case = Case(op, shape, last)
    return OPS[op].function, (), case.tensors("meta") | case.options() | others


modulation = {name: meta(2, 320) for name in ("input_bias", "mod_scale", "mod_shift")}
pixels_last = meta(64, 56, 56, 256).permute(0, 3, 1, 2)
CASES = {
    "narrow": layer(65536, 96),
    "ordinary": layer(16384, 1000, dtype=torch.float16),
    "ordinary float32": layer(16384, 4096, dtype=torch.float32),
    "ordinary 8192": layer(16384, 8192),
    "residual": (wn.add_rms_norm, (meta(16384, 7168), meta(16384, 7168), 7168, meta(7168)), {}),
    "every fusion": fused(16384, 8192),
    "per head": (wn.rms_norm, (meta(4096, 48, 128)[:, :32], 128, meta(32, 128)), {}),
    "strided": layer(128, 96, 56, 56),
    "strided looped": (wn.rms_norm, (pixels_last, (56, 56), meta(56, 56)), {"dim": 2}),
    "unaligned": layer(16383, 1501),
    "wide looped": (wn.rms_norm, (meta(1024, 65536), 65536, meta(65536)), {}),
    "wide split": layer(64, 2**20),
    "modulated": bench_case("mod_layer", (4, 4096, 3072)),
    "gated": bench_case("gated_rms", (16384, 4096)),
    "quantized rows": bench_case("add_rms_int8smooth", (16384, 5120)),
    "quantized fn": bench_case(
        "add_rms_fp8g128", (8192, 7168), quant=wn.Quant(torch.float8_e4m3fn, group_size=128)
    ),
    "quantized fnuz": bench_case("add_rms_fp8", (16384, 4096), quant=wn.Quant(torch.float8_e4m3fnuz)),
    "quantized mxfp4": bench_case("add_rms_mxfp4", (16384, 4096)),
    "channels held": bench_case("instance", (16, 256, 64, 64)),
    "channels in turns": bench_case("group_silu", (16, 1280, 32, 32)),
    "channels split": bench_case("batch_add_relu", (16, 3, 1024, 1024)),
    "channels by fours": bench_case("batch_relu", (32, 1024, 14, 14)),
    "channels-last split": bench_case("group_silu", (2, 320, 128, 128), True, **modulation),
}


def only_merges(launch):
    return launch.kernel.startswith("channel") and launch._operands.input is None


def converts(plan, launch, target):
    """Return whether a kernel converts to fp8 straight from float32, with one rounding."""
    assembly = offline.compile_launch(plan, launch, target).asm[
        "amdgcn" if target.backend == "hip" else "ptx"
    ]
    return "v_cvt_pk_fp8_f32" in assembly or "cvt.rn.satfinite.e4m3x2.f32" in assembly


def waits_first(plan, launch, target):
    """Return whether a launch that starts early waits for its turn before it touches memory."""
    if not launch._link.follows:
        return True
    before, wait, _ = offline.compile_launch(plan, launch, target).asm["ptx"].partition("griddepcontrol.wait")
    return bool(wait) and not re.search(r"(ld|st|shared)\.global", before)


def resources(target):
    found = {}
    for name, (function, args, kwargs) in CASES.items():
        plan = wn.plan(function, *args, target=target.name, **kwargs)
        found[name] = [
            dataclasses.asdict(each)
            | {"merges": only_merges(launch), "converts": converts(way, launch, target)}
            | {"waits_first": waits_first(way, launch, target)}
            for way in filter(None, (plan, plan.backward))
            for launch, each in zip(way.launches, offline.resources(way, target), strict=True)
        ]
    return found


def count_kernels(calls, target):
    hashes = {}
    for function, args, kwargs in calls:
        plan = wn.plan(function, *args, target=target.name, **kwargs)
        for way in (plan, plan.backward):
            for launch in way.launches:
                hashes.setdefault(launch.kernel, set()).add(offline.compile_launch(way, launch, target).hash)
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
    print(json.dumps(globals()[sys.argv[1]](TARGETS[sys.argv[2]])))
