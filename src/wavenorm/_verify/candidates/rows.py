"""Passes of the row ops."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from wavenorm._core.activations import ACTIVATIONS
from wavenorm._core.layout import meta_of, present, without
from wavenorm._core.operands import Shape, Stage, named
from wavenorm._core.schedule import Pass
from wavenorm._functions import bind, passes_of
from wavenorm._rownorm import functional as rows
from wavenorm._rownorm.operands import OPERANDS
from wavenorm._rownorm.pair import PAIR, Pair, as_second
from wavenorm._rownorm.quant.formats import ELEMENTS, MXFP4, MXFP8, NVFP4, Quant
from wavenorm._rownorm.rope.description import Rope
from wavenorm._rownorm.unnormed import apply_rope, glu, glu_quant, quantize
from wavenorm._verify.candidates.grid import (
    DTYPES,
    Arguments,
    like,
    meta,
    passes,
    sizes,
    sweep,
    views,
)


def _affine(input: Tensor, dim: int = 2) -> Arguments:
    column = meta(input.shape[dim], dtype=input.dtype)
    return {"normalized_shape": input.shape[dim], "dim": dim, "weight": column, "bias": column}


def _row_options(input: Tensor, dim: int = 2) -> list[Arguments]:
    width, dtype = input.shape[dim], input.dtype
    by_sample = [size if axis in (0, dim) else 1 for axis, size in enumerate(input.shape)]
    column, modulation = meta(width, dtype=dtype), meta(*by_sample, dtype=dtype)
    shapes = {Shape.FULL: like(input), Shape.COLUMN: column, Shape.BROADCAST: modulation}

    def fused(*stages: Stage) -> Arguments:
        operands = (OPERANDS[name] for name in named(OPERANDS, *stages) if name != "input")
        return {each.name: shapes[each.shape] for each in operands if each.trained}

    before = fused(Stage.SUM, Stage.PRE)
    before |= {"residual": like(input, torch.float32), "round_before_weight": True}
    after = fused(Stage.AFFINE)
    return [
        _affine(input, dim),
        before | after | fused(Stage.POST) | {"activation": "gelu"},
        before,
        after,
        {"input_bias": column},
        {"weight": None, "bias": None},
        {"residual": like(input)},
        {"kind": "rms", "bias": None},
        {"kind": "rms", "bias": None, "residual": like(input)},
        fused(Stage.POST) | {"post_residual": like(input)},
        {"gate": like(input), "gate_first": True, "gate_activation": "sigmoid"},
        *({"activation": name} for name in ACTIVATIONS),
        *_addressing_steps(input, dim),
    ]


def _addressing_steps(input: Tensor, dim: int, head: int | None = None) -> list[Arguments]:
    """Return the options that work out addresses or indices of their own."""
    each_row = meta(*(1 if axis == dim else size for axis, size in enumerate(input.shape)), dtype=input.dtype)
    found: list[Arguments] = [
        {"dropout_p": 0.25, "input_scale": each_row},
        {"mod_scale": like(input), "mod_shift": like(input)},
        {"residual": like(input), "dropout_p": 0.25, "input_scale": like(input)},
    ]
    return found + [{"rope": each} for each in (_ropes(input, head) if dim == 2 else ())]


def _ropes(input: Tensor, head: int | None = None) -> list[Rope]:
    """Return each pairing with each kind of table, if the input has an even width."""
    head, tokens = head or math.gcd(input.shape[2], 32), input.shape[1]
    if head % 2:
        return []
    part = head // 2 if head % 32 == 0 else head
    full, compact = (meta(tokens, size, dtype=input.dtype, grad=False) for size in (head, part // 2))
    indexed: Arguments = {
        "rotary_dim": part,
        "positions": meta(*input.shape[:2], dtype=torch.int64, grad=False),
    }
    return [
        Rope(table, table, interleaved=interleaved, head_dim=head, **options)
        for table, options in ((full, {}), (compact, indexed))
        for interleaved in (False, True)
    ]


def _norm_passes(input: Tensor, given: Arguments) -> list[Pass]:
    name = f"{'add_' * ('residual' in given)}{given.get('kind', 'layer')}_norm"
    return passes(getattr(rows, name), input, **without(given, "kind"))


def block(input: Tensor, head: int) -> Iterator[Pass]:
    """Yield passes that between them have each of those options, and a packed GLU."""
    dropout, tokens, _, halves, *_, interleaved = _addressing_steps(input, 2, head)
    yield from _norm_passes(
        input, _affine(input) | dropout | tokens | interleaved | {"residual": like(input)}
    )
    yield from passes(apply_rope, input, **halves)
    yield from passes(glu, input)


def addressing() -> Iterator[Pass]:
    """Yield each of those options, and the ops with no norm, in each view and along either axis."""
    across = [(3, 11, width) for width in (*sizes(96), 2048, 4096, 4104)]
    along = [(2, count, 96) for count in sizes(72)] + [(2, 72, width) for width in (*sizes(32), 40, 4224)]
    shapes = [(shape, 2) for shape in across] + [(shape, 1) for shape in along]
    for (shape, dense_axis), dtype in itertools.product(shapes, DTYPES):
        for input in views(shape, dense_axis, dtype):
            for step in _addressing_steps(input, 2):
                yield from passes(apply_rope, input, **step) if "rope" in step else ()
                yield from _norm_passes(input, _affine(input) | step) if dtype != torch.float16 else ()
            yield from _glus(input, ACTIVATIONS if dtype == DTYPES[0] else ["silu"])
    # Split rows, whose reducing launch reads no addend, and whose heads may be all that narrows an access.
    for width, dtype in itertools.product((20000, 20480), DTYPES):
        for input in views((2, 2, width), 2, dtype):
            steps = _addressing_steps(input, 2, head=10)[2:4]
            yield from (each for step in steps for each in _norm_passes(input, _affine(input) | step))
    yield from _heads_of_one_token()
    # Windows, and a scale with one element.
    for dtype, scale in itertools.product(DTYPES, ((), (2, 129, 121))):
        input = meta(2, 129, 121, dtype=dtype)
        yield from _norm_passes(input, _affine(input) | {"input_scale": meta(*scale, dtype=dtype)})


def _heads_of_one_token() -> Iterator[Pass]:
    """Yield rotations by float32 tables that all heads share."""
    for dtype, heads, width in itertools.product(DTYPES, (4, 24, 32), (32, 96, 128)):
        input = meta(2, 5, heads, width, dtype=dtype)
        full, compact = (meta(5, 1, size, dtype=torch.float32, grad=False) for size in (width, width // 4))
        indexed: Arguments = {
            "rotary_dim": width // 2,
            "positions": meta(2, 5, dtype=torch.int64, grad=False),
        }
        for (table, options), interleaved in itertools.product(
            ((full, {}), (compact, indexed)), (False, True)
        ):
            rope = Rope(table, table, interleaved=interleaved, **options)
            yield from _norm_passes(input, _affine(input, 3) | {"rope": rope})


def _glus(input: Tensor, activations: Iterable[str]) -> Iterator[Pass]:
    for name in activations:
        yield from passes(glu, input, like(input), activation=name, limit=1.5)
    for tensors in [(input, like(input)), (input,)][: 2 - input.shape[2] % 2]:
        yield from passes(glu, *tensors)
        yield from passes(glu_quant, *tensors, quant=Quant(torch.int8), limit=1.5)


def _rms_options(absent: Sequence[str], input: Tensor) -> list[Arguments]:
    return [options | {"kind": "rms"} | dict.fromkeys(absent) for options in _row_options(input)]


def _modulated(input: Tensor) -> list[Arguments]:
    modulation = meta(input.shape[0], 1, input.shape[2], dtype=input.dtype)
    plain = _affine(input) | {"mod_scale": modulation, "mod_shift": modulation}
    return [plain, {"kind": "rms", "bias": None, "residual": like(input)}]


def row_norms() -> Iterator[Pass]:
    """Yield the row norms' passes."""
    widths = sizes(8, 1000, 3072, 12000, 15000, 16384, 41000, 49152, 70016, 2**18 + 8, 2**18 + 2**13)
    # Odd widths take another regime from 256 rows on.
    shapes = [(3, 3 if width > 5000 else 11, width) for width in widths]
    shapes += [(2, count, width) for count in (128, 129) for width in (121, 129, 1001, 41001, 41473)]
    widest = [(3, 3, width) for width in sizes(11000, 18000, 24576, 32768, 36000)]
    strided = [(2, width, plane) for width in (3, 8, 24, 250, 1300, 1536, 4200, 4224) for plane in sizes(72)]
    affine = "weight", "bias"
    calls = itertools.chain(
        sweep(shapes, 2, _row_options),
        # With fewer parameters, wider rows fit a tile.
        *(sweep(widest, 2, partial(_rms_options, absent)) for absent in (affine[:1], affine[1:], affine)),
        # With none, backward's reducing launch has no pipeline.
        sweep(
            [(3, 3, width) for width in sizes(2**18 + 8)], 2, lambda input: _rms_options(affine, input)[:1]
        ),
        sweep([(3, 3, width) for width in (*sizes(12000), 15064)], 2, _modulated),
        sweep(strided, 2, partial(_row_options, dim=1)),
    )
    for input, given in calls:
        yield from _norm_passes(input, given)


def quantizing() -> Iterator[Pass]:
    """Yield the passes that quantize."""
    int8 = Quant(torch.int8)
    formats = [
        *(Quant(getattr(torch, name)) for name in ELEMENTS),
        MXFP4,
        dataclasses.replace(MXFP8, scale_layout="blocked"),
        Quant(torch.float8_e4m3fn, group_size=128, scale_layout="column", scale_dtype=torch.bfloat16),
        Quant(torch.int8, static_scale=torch.empty((), device="meta")),
        Quant(torch.int8, scale_dtype=torch.float16),
        dataclasses.replace(NVFP4, scale_layout="blocked", tensor_scale=torch.empty((), device="meta")),
        dataclasses.replace(MXFP4, scale_layout="swizzled", scale_rounding="even"),
        Quant(torch.float8_e4m3fnuz, group_size="tensor"),
    ]

    def options(input: Tensor) -> list[Arguments]:
        plain, *fused = _row_options(input)
        stored = {"keep_output": True, "smooth_scale": plain["weight"]}
        return [plain | {"quant": int8}, stored, *fused, *({"quant": each} for each in formats)]

    shapes = [(3, 3, width) for width in (*sizes(200, 3072, 41000, 49152, 70016), 2**17, 2**18 + 8)]
    for input, given in sweep(shapes, 2, options):
        function, others = getattr(rows, f"{given.get('kind', 'layer')}_norm_quant"), without(given, "kind")
        yield from passes(function, input, **others)
        yield from passes(function, input, **others | {"quant": MXFP8})
        yield from passes(quantize, input, others["quant"])
        yield from by_expert(input, others["quant"])
        yield from counted(input[0], others["quant"]) if others["quant"].group_size != "tensor" else ()
        yield from (
            passes(glu_quant, input, quant=others["quant"], limit=1.5) if input.shape[2] % 2 == 0 else ()
        )


def pairs() -> Iterator[Pass]:
    """Yield a norm beside a second one, with each of the two at each alignment."""
    formats = None, Quant(torch.int8), Quant(torch.float8_e4m3fn, group_size=128), MXFP4
    widths = [(width, 64) for width in sizes(256, 4096)] + [(256, width) for width in sizes(64, 4096)]
    for (width, other), quant, dtype in itertools.product(widths, formats, DTYPES):
        input, second = meta(5, width, dtype=dtype), meta(5, other, dtype=dtype)
        for residual in (None, like(input)):
            given = {"weight": meta(width, dtype=dtype), **present({"residual": residual, "quant": quant})}
            function = (
                rows.rms_norm_quant if quant else rows.rms_norm if residual is None else rows.add_rms_norm
            )
            _, tensors, norm = bind(function, (input,), {"normalized_shape": width, **given})
            _, others, plain = bind(rows.rms_norm, (second, other, meta(other, dtype=dtype)), {})
            yield from passes_of(PAIR, {**tensors, **as_second(others)}, Pair(norm, plain))


def by_expert(input: Tensor, format: Quant) -> list[Pass]:
    """Return a pass that smooths each row for its experts."""
    smooth = meta(5, input.shape[-1], dtype=input.dtype)
    ids = meta(*input.shape[:-1], 2, dtype=torch.int32, grad=False)
    return passes(quantize, input, format, smooth_scale=smooth, expert_ids=ids)


def counted(input: Tensor, format: Quant) -> list[Pass]:
    """Return a pass that quantizes only as many rows as a tensor says."""
    count = {"num_rows": meta_of(meta(1, dtype=torch.int32, grad=False))}
    return [
        dataclasses.replace(each, inputs={**each.inputs, **count}) for each in passes(quantize, input, format)
    ]
