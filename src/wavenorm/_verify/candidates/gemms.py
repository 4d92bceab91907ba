"""Passes of the GEMMs."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from wavenorm._core.schedule import Pass
from wavenorm._core.target import Target
from wavenorm._dispatch.modes import KERNEL_DTYPES
from wavenorm._functions import bind, passes_of
from wavenorm._gemm import op
from wavenorm._gemm.dequantize import DEQUANTIZE, Dequantize, as_input
from wavenorm._gemm.linear import as_gemm, linear
from wavenorm._gemm.problem import from_text, to_text
from wavenorm._gemm.tiles import tilings
from wavenorm._rownorm.quant.formats import ELEMENTS, INT4, MXFP4, MXFP8, NVFP4, Quant
from wavenorm._rownorm.unnormed import quantize
from wavenorm._verify.candidates.grid import (
    meta,
    passes,
    sizes,
    views,
)
from wavenorm._verify.gemm_samples import GEMMS, plan_traced, sample_tensors


def gemms(target: Target) -> Iterator[Pass]:
    """Yield the passes of `wn.linear` and of fused GEMMs."""
    constant = partial(meta, grad=False)
    narrow = [torch.int8, *(getattr(torch, name) for name in target.dots if name.startswith("float8"))]
    pairs = [(each, other) for each in KERNEL_DTYPES for other in (each, *narrow)]
    pairs += [(each, each) for each in narrow]
    for (left, right), m, k in itertools.product(pairs, (5, 40, 300), sizes(192, 4096)):
        weight, scale = constant(136, k, dtype=right), constant(136, dtype=torch.float32)
        for input in views((m, k), 1, left):
            given: Any = input.detach()
            if left in narrow:
                quantized = quantize(meta(m, k, dtype=torch.float32), Quant(left))
                given = dataclasses.replace(quantized, data=given)
            for each in passes(linear, given, weight, weight_scale=scale):
                gemm, shape = as_gemm(each.norm, each.inputs, k, {}), each.outputs["output"].shape
                yield each
                yield from _tuned(op.Fused(to_text(gemm), shape, ()), each.inputs, target)
    yield from _dequantizing()
    # A smaller M or N takes smaller tiles.
    shapes = itertools.product((5, 24, 40, 100, 300, 1000), (16, 32, 64, 264, 1000), sizes(192))
    for (m, n, k), dtype in itertools.product(shapes, (torch.bfloat16, torch.float32)):
        for right in (dtype, torch.int8):
            yield from passes(linear, constant(m, k, dtype=dtype), constant(n, k, dtype=right))
    for name, m, k in itertools.product(GEMMS, (5, 300), (200, 4096)):
        tensors = sample_tensors(name, (m, k, 136), torch.bfloat16, torch.device("meta"))
        if (source := plan_traced(GEMMS[name][0], tensors.values(), target)._source) is not None:
            yield from _tuned(source.norm, source.inputs, target)


def _dequantizing() -> Iterator[Pass]:
    """Yield the passes of `wn.linear` that decode bytes or spread scales, for each operand."""
    formats = [Quant(getattr(torch, name)) for name in ELEMENTS]
    formats += [
        Quant(INT4, group_size=128, scale_dtype=torch.bfloat16),
        Quant(INT4, group_size=512),
        Quant(torch.int8, group_size=32),
    ]
    formats += [MXFP8, MXFP4, dataclasses.replace(NVFP4, scale_layout="blocked")]
    for quant, m, k in itertools.product(formats, (5, 12, 24, 40, 300), sizes(512, 4096)):
        input, weight = (meta(rows, k, dtype=torch.bfloat16, grad=False) for rows in (m, 136))
        yield from passes(linear, input, quantize(weight, quant))
        yield from passes(linear, quantize(input, quant), quantize(weight, quant))
    for quant, dtype, k in itertools.product(formats, (torch.bfloat16, torch.float16), sizes(192, 512)):
        yield _for_blas(quantize(meta(20, k, dtype=dtype, grad=False), quant), None, k, dtype)
    for weight in views((20, 512), 1, torch.int8):
        yield _for_blas(weight, meta(20, dtype=torch.float32, grad=False), 512, torch.bfloat16)


def _for_blas(weight: Any, scale: torch.Tensor | None, k: int, dtype: torch.dtype) -> Pass:
    _, tensors, call = bind(linear, (meta(2, k, dtype=dtype, grad=False), weight), {"weight_scale": scale})
    return passes_of(DEQUANTIZE, as_input(tensors), Dequantize(dtype, call.weight_packing))[0]


def _tuned(fused: op.Fused, inputs: Mapping[str, Any], target: Target) -> Iterator[Pass]:
    """Yield a GEMM in each tiling that the backend may choose."""
    for tiling in tilings(from_text(fused.text), fused.shape, list(inputs.values()), target):
        yield op.fused_pass(fused._replace(tiling=tuple(tiling)), inputs.values())
