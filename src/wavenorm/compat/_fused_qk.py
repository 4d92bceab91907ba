"""AITER's RMSNorms of a query and a key, into the caller's buffers. Only the query is ever quantized."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from wavenorm._core.errors import ArgumentError
from wavenorm.compat._arguments import FP4, MX_GROUP, check_input, check_like, check_type, checked_group_size
from wavenorm.compat._buffers import as_floats, check_no_overlap, check_untracked, data_dtype
from wavenorm.compat._calls import Norm, Second, checked_rms, checked_second_rms, quantize, run
from wavenorm.compat._quant_types import QuantType, name_of

_Q, _K = ("q", "q_weight", "q_epsilon"), ("k", "k_weight", "k_epsilon")
_TERMS = ("q", "q_residual")
_ALIASES = (
    ("q_out_quantized", _TERMS),
    ("q_out_unquantized", _TERMS),
    ("q_res_out", _TERMS),
    ("k_out", ("k",)),
)


class _Arguments(NamedTuple):
    """What the three functions share, in their order."""

    q_out_quantized: Any
    q_out_scale: Any
    q: Any
    q_weight: Any
    q_epsilon: float
    q_out_unquantized: Any
    k_out: Any
    q_res_out: Any
    k: Any
    k_weight: Any
    k_epsilon: float | None
    q_residual: Any
    gemma_norm: bool


def fused_qk_rmsnorm(
    q_out_quantized: Tensor | None = None,
    q_out_scale: Tensor | None = None,
    q: Tensor | None = None,
    q_weight: Tensor | None = None,
    q_epsilon: float = 1e-6,
    q_out_unquantized: Tensor | None = None,
    k_out: Tensor | None = None,
    q_res_out: Tensor | None = None,
    k: Tensor | None = None,
    k_weight: Tensor | None = None,
    k_epsilon: float | None = None,
    q_residual: Tensor | None = None,
    gemma_norm: bool = False,
    quant_type: QuantType = QuantType.No,
    group_size: int | None = None,
    transpose_scale: bool = False,
) -> None:
    """Write the norms of `q + q_residual` and of `k`. With no quantizing, `q_out_quantized` takes floats."""
    given = _Arguments(
        q_out_quantized, q_out_scale, q, q_weight, q_epsilon, q_out_unquantized, k_out, q_res_out,
        k, k_weight, k_epsilon, q_residual, gemma_norm,
    )  # fmt: skip
    kind = name_of("quant_type", quant_type)
    if kind == "per_Tensor":
        raise ArgumentError("quant_type may not be per_Tensor here")
    if kind not in ("No", "per_Token"):
        default = MX_GROUP if kind == "per_1x32" else 128
        _by_group(given, default if group_size is None else group_size, transpose_scale)
    elif group_size is not None:
        raise ArgumentError(f"group_size={group_size} needs groups, but quant_type is {kind}")
    elif kind == "per_Token":
        _run(given, 0)
    elif q_out_scale is not None:
        raise ArgumentError("q_out_scale would not be written, since quant_type is No")
    else:
        _run(given, None)


def fused_qk_rmsnorm_group_quant(
    q_out_quantized: Tensor | None = None,
    q_out_scale: Tensor | None = None,
    q: Tensor | None = None,
    q_weight: Tensor | None = None,
    q_epsilon: float = 1e-6,
    q_out_unquantized: Tensor | None = None,
    k_out: Tensor | None = None,
    q_res_out: Tensor | None = None,
    k: Tensor | None = None,
    k_weight: Tensor | None = None,
    k_epsilon: float | None = None,
    q_residual: Tensor | None = None,
    group_size: int = 128,
    transpose_scale: bool = False,
    gemma_norm: bool = False,
) -> None:
    """Do the same, with a scale for each group. Without `q_out_scale`, `q_out_unquantized` is the result."""
    given = _Arguments(
        q_out_quantized, q_out_scale, q, q_weight, q_epsilon, q_out_unquantized, k_out, q_res_out,
        k, k_weight, k_epsilon, q_residual, gemma_norm,
    )  # fmt: skip
    _by_group(given, group_size, transpose_scale)


def fused_qk_rmsnorm_per_token_quant(
    q_out_quantized: Tensor | None = None,
    q_out_scale: Tensor | None = None,
    q: Tensor | None = None,
    q_weight: Tensor | None = None,
    q_epsilon: float = 1e-6,
    q_out_unquantized: Tensor | None = None,
    k_out: Tensor | None = None,
    q_res_out: Tensor | None = None,
    k: Tensor | None = None,
    k_weight: Tensor | None = None,
    k_epsilon: float | None = None,
    q_residual: Tensor | None = None,
    gemma_norm: bool = False,
) -> None:
    """Do the same, with a scale for each row."""
    given = _Arguments(
        q_out_quantized, q_out_scale, q, q_weight, q_epsilon, q_out_unquantized, k_out, q_res_out,
        k, k_weight, k_epsilon, q_residual, gemma_norm,
    )  # fmt: skip
    _run(given, 0)


def _by_group(given: _Arguments, group_size: int, transposed: bool) -> None:
    if given.q_out_scale is None:
        if given.q_out_quantized is not None:
            raise ArgumentError("q_out_quantized needs a q_out_scale, but that is None")
        check_type("q_out_unquantized", given.q_out_unquantized)
        _run(given, None)
        return
    check_input("q", given.q)
    check_type("q_out_scale", given.q_out_scale)
    e8m0 = data_dtype("q_out_quantized", given.q_out_quantized) == FP4 or given.q_out_scale.itemsize == 1
    if transposed and e8m0 and group_size == MX_GROUP:
        raise ArgumentError(f"transpose_scale is not supported for e8m0 scales in groups of {MX_GROUP}")
    _run(given, checked_group_size(group_size, given.q.shape[-1]), transposed)


def _run(given: _Arguments, group_size: int | None, transposed: bool = False) -> None:
    """Check both norms, and then run them. A `group_size` of 0 is a row, and None does not quantize."""
    first, second = _checked(given, quantizes=group_size is not None)
    floats = given.q_out_unquantized
    if group_size is not None:
        quantize(
            given.q_out_quantized,
            given.q,
            ("q_out_scale", given.q_out_scale),
            first,
            out_name="q_out_quantized",
            residual=None if given.q_residual is None else (given.q_residual, given.q_res_out),
            unquantized=floats,
            group_size=group_size,
            shuffle=transposed,
            second=second,
        )
        return
    out, total = given.q_out_quantized if floats is None else floats, given.q_res_out
    tensors = first.tensors(given.q, residual=given.q_residual, output=out, sum=total)
    with torch.no_grad():
        run(tensors, first.options(given.q, out, total), second)


def _checked(given: _Arguments, quantizes: bool) -> tuple[Norm, Second | None]:
    """Return the two norms. Only the quantized values and their scales are left for the first to check."""
    q, k, second = given.q, given.k, None
    first = checked_rms(_Q, q, given.q_weight, given.q_epsilon, given.gemma_norm)
    if given.q_out_unquantized is not None:
        as_floats("q_out_unquantized", given.q_out_unquantized, q)
    if quantizes:
        check_type("q_out_quantized", given.q_out_quantized)
        check_type("q_out_scale", given.q_out_scale)
    elif given.q_out_unquantized is None:
        as_floats("q_out_quantized", given.q_out_quantized, q)
    elif given.q_out_quantized is not None:
        raise ArgumentError("with no quantizing, pass q_out_quantized or q_out_unquantized, but not both")
    if given.q_residual is not None:
        check_like("q_residual", given.q_residual, q.shape, q.device)
        as_floats("q_res_out", given.q_res_out, q)
    elif given.q_res_out is not None:
        raise ArgumentError("q_res_out would not be written, since q_residual is None")
    if k is not None:
        epsilon = given.q_epsilon if given.k_epsilon is None else given.k_epsilon
        steps = checked_second_rms(_K, q, k, given.k_weight, epsilon, given.gemma_norm)
        second = Second(k, steps, as_floats("k_out", given.k_out, k), given.k_out)
    elif given.k_out is not None:
        raise ArgumentError("k_out would not be written, since k is None")

    written = {name: getattr(given, name) for name in ("q_out_scale", *dict(_ALIASES))}
    read = {"q": q, "q_residual": given.q_residual, "q_weight": given.q_weight}
    check_untracked(written)
    check_no_overlap(written, read if k is None else {**read, "k": k, "k_weight": given.k_weight}, _ALIASES)
    return first, second
