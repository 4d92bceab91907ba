"""Compiles fused products for one target and prints their resources, for test_compile.py."""

import dataclasses
import json
import sys

import torch
import torch.nn.functional as F

import wavenorm as wn
from wavenorm._gemm import cost, op
from wavenorm._gemm.planner import plan_gemm
from wavenorm._runtime import offline
from wavenorm._target import TARGETS


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def swiglu(x, gain, first, second):
    h = F.rms_norm(x, (4096,), gain)
    return F.silu(F.linear(h, first)) * F.linear(h, second)


def groups(x, codes, scales):
    return F.linear(x, (codes.to(x.dtype) * scales).flatten(1))


def rewritten(target, function, *tensors):
    """Return the product, the shape and the tensors that the pass would weigh."""
    found = []
    cost.estimate = lambda *given: found.append(given) or 0.0
    wn.explain(function, tensors, target=target.name)
    return found[0][:3]


def plans(target):
    def direct(*args, **kwargs):
        return wn.plan(wn.linear, *args, **kwargs, target=target.name)

    def fused(*given):
        gemm, shape, specs = rewritten(target, *given)
        return plan_gemm(gemm, shape, dict(zip(op.NAMES, specs, strict=False)), target)

    found = {
        "gelu": direct(meta(16384, 768), meta(3072, 768), meta(3072), activation="gelu"),
        "swiglu": fused(swiglu, meta(16, 4096), meta(4096), meta(14336, 4096), meta(14336, 4096)),
        "groups": fused(groups, meta(64, 14336), meta(4096, 112, 128, dtype=torch.int8), meta(4096, 112, 1)),
    }
    for name in ["int8", *[each for each in target.dots if each.startswith("float8_e4")]]:
        dtype = getattr(torch, name)
        input = wn.quantize(meta(256, 4096), wn.Quant(dtype))
        found[name] = direct(input, meta(4096, 4096, dtype=dtype), weight_scale=meta(4096))
    return found


if __name__ == "__main__":
    target = TARGETS[sys.argv[1]]
    resources = {name: offline.resources(plan, target) for name, plan in plans(target).items()}
    print(json.dumps(resources, default=dataclasses.asdict))
