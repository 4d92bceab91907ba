"""From a GEMM, its tensors and a target to launches and workspace."""

import math
from collections.abc import Mapping, Sequence

import torch

from wavenorm._core.integers import ceil_div
from wavenorm._core.layout import VECTOR_BYTES, Metas, TensorMeta, dense, dtype_name
from wavenorm._core.planning import finish, kernel_name, register_limit
from wavenorm._core.schedule import Buffers, Launch, Schedule
from wavenorm._core.target import MIN_WAVES, Target
from wavenorm._gemm import capability, cost
from wavenorm._gemm.formula import IDENTITY, SCALED, source
from wavenorm._gemm.kernels.arguments import AxisGroup, GemmTensors, GemmTile, Matrix, OperandTile, Vector
from wavenorm._gemm.problem import Gemm, Source, Term
from wavenorm._gemm.tiles import SKINNY_M, SMALL_SHARED_BYTES, Tiling, has_right_prologue, tilings
from wavenorm._kernels.arguments import Generated
from wavenorm._rownorm.quant.formats import ELEMENTS, POWER_OF_TWO

_MODULE = "wavenorm._gemm.kernels.gemm"
_TRITON_NAMES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.int8: "int8",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e4m3fnuz: "fp8e4b8",
    torch.float8_e5m2: "fp8e5",
}
# Latency sets the time of split-K's reduction, so its tiles are small and many.
_REDUCTION = Tiling(block_m=4, block_n=128, block_k=0, warps=MIN_WAVES, stages=1)
# The rows and columns that a program dequantizes for BLAS.
_OPERAND_TILE = 8, 512
# In elements. A tile's indices run past a tensor's end, though its masks do not.
_MAX_SHORT_OFFSET = 2**30
# The fewest rows of A for which Triton uses wgmma, Hopper's asynchronous matrix instruction.
_WGMMA_ROWS = 64


def plan_gemm(
    gemm: Gemm,
    inputs: Metas,
    outputs: Metas,
    target: Target,
    tiling: Tiling | None = None,
    encodings: Mapping[str, str] | None = None,
) -> Schedule:
    """Plan a GEMM, whose tensors are in `inputs` in order. `encodings` names the formats of plain bytes."""
    metas, shape, device = list(inputs.values()), outputs["output"].shape, outputs["output"].device
    if (reason := capability.refusal(gemm, metas, target)) is not None:
        return Schedule(target.name, reason=reason)
    batches, m, n = gemm.sizes(shape)
    if math.prod(shape) == 0:
        return finish(target, [], Buffers(inputs, outputs))

    encodings = encodings or {}
    weight, *scales = (named for _, named in gemm.by_term(list(inputs.items()))[1])
    groups = [meta.shape[-1] for _, meta in scales] if _has_nibbles(encodings.get(weight[0])) else None
    tiling = tiling or tilings(gemm, shape, metas, target, groups)[0]
    scratch = {}
    if tiling.split_k > 1:
        accumulator_dtype = torch.int32 if gemm.dtype == torch.int8 else torch.float32
        scratch["partials"] = dense((tiling.split_k * gemm.accumulators, *shape), accumulator_dtype, device)
        if gemm.eps is not None:
            scratch["squares"] = dense((tiling.split_k, batches * m), torch.float32, device)
    buffers = Buffers(inputs, outputs, scratch)
    left, right, epilogue = (
        tuple(_matrix(source, *named, constant_first=index == 1) for source, named in term)
        for index, term in enumerate(gemm.by_term(list(inputs.items())))
    )
    wgmma = _uses_wgmma(gemm, metas, m, tiling, target)
    left, right = (
        tuple(_in_runs(each, encodings.get(each.pointer), tiling.block_k, target, wgmma) for each in operand)
        for operand in (left, right)
    )
    workspace = [Vector(name) if name in scratch else None for name in ("partials", "squares")]
    tensors = GemmTensors(left, right, epilogue, Vector("output"), *workspace)
    tile = _tile(gemm, tiling, buffers, target, wgmma)
    if gemm.k % 2 and any(each.NIBBLES for each in left):
        # The unused half of a row's last byte is loaded, whatever it holds.
        tile = tile._replace(pads_left=True)
    # Scaling a block's sums takes a second set of accumulators, for which only small tiles have room.
    if m <= SKINNY_M and target.async_copy and _has_scale_for_block(gemm.right, right, tiling.block_k):
        tile = tile._replace(scales_sums=True)
    formulas = gemm.left.formula, IDENTITY if tile.scales_sums else gemm.right.formula, gemm.epilogue.formula

    def launch(tile: GemmTile, tiling: Tiling) -> Launch:
        programs = tiling.split_k * batches * ceil_div(m, tile.block_m) * ceil_div(n, tile.block_n)
        left, right, epilogue = (Generated(source(each)) for each in formulas)
        arguments = {"tensors": tensors, "m": m, "total_m": batches * m, "TILE": tile}
        arguments |= {"LEFT": left, "RIGHT": right, "EPILOGUE": epilogue, "NAME": _name(gemm, tile)}
        block, options = (tile.block_m, tile.block_n), {"num_stages": tiling.stages}
        if target.shared_bytes <= SMALL_SHARED_BYTES:
            # Registers then need not be spared.
            options |= register_limit(target.thread_registers(tiling.warps * target.wave), target)
        return Launch("gemm", (programs,), tiling.warps, block, _MODULE, arguments, options)

    if tiling.split_k == 1:
        return finish(target, [launch(tile, tiling)], buffers)
    partial = launch(tile._replace(runs_epilogue=False), tiling)
    tile = tile._replace(block_m=_REDUCTION.block_m, block_n=_REDUCTION.block_n, swap_ab=False)
    return finish(target, [partial, launch(tile._replace(runs_mainloop=False), _REDUCTION)], buffers)


def plan_operand(
    term: Term, inputs: Metas, outputs: Metas, target: Target, encodings: Mapping[str, str]
) -> Schedule:
    """Plan a right operand's prologue alone, whose result is the dense (N, K) output."""
    output = outputs["output"]
    if unread := capability.unreadable(inputs.values(), target):
        return Schedule(target.name, reason=f"{target.name} has no instruction for {dtype_name(unread[0])}")
    (n, k), (block_n, block_k) = output.shape, _OPERAND_TILE
    right = tuple(
        _in_runs(_matrix(axes, name, meta, constant_first=True), encodings.get(name), block_k, target)
        for axes, (name, meta) in zip(term.sources, inputs.items(), strict=True)
    )
    long_offsets = max(each.extent for each in (*inputs.values(), output)) > _MAX_SHORT_OFFSET
    tile = OperandTile(
        block_n, block_k, n, k, ceil_div(k, block_k), _TRITON_NAMES[output.dtype], long_offsets
    )
    arguments = {
        "tensors": GemmTensors((), right, (), Vector("output"), None, None),
        "RIGHT": Generated(source(term.formula)),
        "TILE": tile,
        "NAME": "dequantize",
    }
    grid, module = (ceil_div(n, block_n) * tile.k_steps,), "wavenorm._gemm.kernels.dequantize"
    launches = [Launch("dequantize", grid, MIN_WAVES, _OPERAND_TILE, module, arguments)]
    return finish(target, launches if output.numel else [], Buffers(inputs, outputs))


def _name(gemm: Gemm, tile: GemmTile) -> str:
    steps = dict.fromkeys(step.op for term in gemm.terms for step in term.formula.steps if step.arguments)
    split = None if tile.split_k == 1 else "split_k" if tile.runs_mainloop else "split_k_reduce"
    return kernel_name("gemm", tile.dtype, "rms_norm" * (gemm.eps is not None), *steps, split)


def _tile(gemm: Gemm, tiling: Tiling, buffers: Buffers, target: Target, wgmma: bool) -> GemmTile:
    metas, (_, m, n) = list(buffers.inputs.values()), gemm.sizes(buffers.outputs["output"].shape)
    extent = max(each.extent for each in (*metas, *buffers.outputs.values(), *buffers.scratch.values()))
    k_steps = ceil_div(gemm.k, tiling.block_k * tiling.split_k)
    even_k = gemm.k == k_steps * tiling.block_k * tiling.split_k

    def pads(term: Term) -> bool:
        """A load past the end gives zeros, but a formula or a broadcast may not."""
        return not even_k and (term.formula.computes or not all(each.ranks[2] for each in term.sources))

    return GemmTile(
        block_m=tiling.block_m,
        block_n=tiling.block_n,
        block_k=tiling.block_k,
        n=n,
        k=gemm.k,
        accumulators=gemm.accumulators,
        dtype=_TRITON_NAMES[gemm.dtype],
        precision="tf32" if capability.uses_tf32(gemm, target) else "ieee",
        eps=gemm.eps,
        swap_ab=_swaps(gemm, metas, m),
        pads_left=pads(gemm.left),
        pads_right=pads(gemm.right),
        long_offsets=extent > _MAX_SHORT_OFFSET,
        split_k=tiling.split_k,
        k_steps=k_steps,
        waits_for_mma=wgmma and not _is_plain(gemm, metas),
        truncates=gemm.dtype == torch.bfloat16 and not target.converts_bfloat16,
        direct_to_lds=target.direct_to_lds,
    )


def _swaps(gemm: Gemm, metas: Sequence[TensorMeta], m: int) -> bool:
    """On Hopper, A has at least 64 rows and B only 8. Only A can come from a prologue's registers."""
    return m <= SKINNY_M or has_right_prologue(gemm, metas)


def _uses_wgmma(gemm: Gemm, metas: Sequence[TensorMeta], m: int, tiling: Tiling, target: Target) -> bool:
    a_rows = tiling.block_n if _swaps(gemm, metas, m) else tiling.block_m
    return target.name == "sm_90" and tiling.warps >= MIN_WAVES and a_rows >= _WGMMA_ROWS


def _is_plain(gemm: Gemm, metas: Sequence[TensorMeta]) -> bool:
    """Return whether both operands go from shared memory to the matrix instruction, and nowhere else."""
    left, right, _ = gemm.by_term(metas)
    return not any(cost.prologues(gemm, metas)) and all(
        source.is_whole(meta) and (meta.strides[-1] == 1 or meta.dtype.itemsize == 2)
        for source, meta in (*left, *right)
    )


def _matrix(source: Source, name: str, meta: TensorMeta, constant_first: bool) -> Matrix:
    batch, first, second = source.split(list(zip(meta.shape, meta.strides, strict=True)))
    vector = VECTOR_BYTES // meta.dtype.itemsize
    groups = _group(batch, vector, False), _group(first, vector, constant_first), _group(second, vector, True)
    if source.start is None:
        return Matrix(name, *groups)
    return Matrix(name, *groups, source.start, source.start + math.prod(size for size, _ in first))


def _in_runs(
    matrix: Matrix, encoding: str | None, block_k: int, target: Target, wgmma: bool = False
) -> Matrix:
    """Say how an operand's tensor is decoded, and how many values along K each of its loads serves."""
    if encoding is not None:
        matrix = matrix._replace(CODE=_code(encoding, target))
        if _has_nibbles(encoding):
            return matrix._replace(RUN=2, NIBBLES=True, IN_WORDS=_computes_in_halves(target) and not wgmma)
    strides, units, _, sizes = matrix.second
    if sizes and strides[0] == 0 and sizes[0] < block_k and block_k % sizes[0] == 0:
        return matrix._replace(second=AxisGroup(strides[1:], units[1:], (), sizes[1:]), RUN=sizes[0])
    return matrix


def _has_scale_for_block(term: Term, matrices: Sequence[Matrix], block_k: int) -> bool:
    """Return whether an operand is nibbles times a scale that stays the same over each block of K."""
    strides, _, _, sizes = matrices[-1].second
    is_constant = bool(sizes) and strides[0] == 0 and sizes[0] % block_k == 0
    return matrices[0].NIBBLES and term.formula == SCALED and matrices[-1].RUN == 1 and is_constant


def _has_nibbles(encoding: str | None) -> bool:
    return encoding in ELEMENTS and ELEMENTS[encoding].bits == 4


def _code(encoding: str, target: Target) -> tuple[int, ...]:
    bits, *fields = (8, 0, 127, 255) if encoding == POWER_OF_TWO else ELEMENTS[encoding][1:]
    return *fields, encoding in target.dots if bits == 8 else _computes_in_halves(target)


def _computes_in_halves(target: Target) -> bool:
    return target.backend == "cuda" and target.converts_bfloat16


def _group(axes: Sequence[tuple[int, int]], vector: int, constant: bool) -> AxisGroup:
    """Merge the (size, stride) of neighbouring axes wherever one stride can walk both."""
    merged: list[tuple[int, int]] = []
    # An axis of size 1 stays if it is alone, since its mask is what gives zeros past the end.
    for size, stride in reversed([axis for axis in axes if axis[0] != 1] or axes[-1:]):
        if merged and stride == merged[-1][0] * merged[-1][1]:
            merged[-1] = (size * merged[-1][0], merged[-1][1])
        else:
            merged.append((size, stride))
    strides, sizes = tuple(stride for _, stride in merged), tuple(size for size, _ in merged[:-1])
    units = tuple(stride and math.gcd(stride, vector) for stride in strides)
    return AxisGroup(strides, units, () if constant else sizes, sizes if constant else ())
