"""For each planner, what its pass must compute: the reference in the same dtypes, and in float64."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wavenorm._channelnorm.family import CHANNELS
from wavenorm._channelnorm.local_steps import INPUT_GRADIENT, MERGE, OUTPUT, SHARE
from wavenorm._channelnorm.operands import RUNNING
from wavenorm._core.layout import only, without
from wavenorm._core.magnitudes import largest_finite, widened
from wavenorm._core.schedule import Pass, Planner
from wavenorm._dispatch.family import Family, Norm, Tensors
from wavenorm._gemm import accuracy as gemms
from wavenorm._gemm import op
from wavenorm._gemm import reference as gemm_reference
from wavenorm._gemm.dequantize import DEQUANTIZE
from wavenorm._gemm.linear import LINEAR, dequantized
from wavenorm._gemm.problem import Gemm, from_text
from wavenorm._rownorm import passes
from wavenorm._rownorm import reference as row_reference
from wavenorm._rownorm.family import ROWS
from wavenorm._rownorm.operands import QUANTIZING, SUM_TERMS, recomputed
from wavenorm._rownorm.pair import PAIR, Pair, halves
from wavenorm._verify.accuracy import FAMILY_RULES, FLOOR, Finding, cloned, judge, judge_quantized, near_kinks

# Equal terms all round the same way, so a thread's sum of hundreds is off by up to this many floors.
_EQUAL_TERMS = 128
# For each result, the size of the largest terms that go into it.
_Sizes = Mapping[str, float]


class Oracle(NamedTuple):
    """A kind of pass. `judge` takes its norm, its inputs as they were, and its results."""

    name: str
    family: Any
    judge: Callable[..., list[Finding]]


@torch.no_grad()
def findings(source: Pass, given: Tensors, results: Tensors) -> list[Finding]:
    """Hold a pass's results to the accuracy rule. No tensor is changed."""
    return ORACLES[source.planner].judge(source.norm, given, results)


@torch.no_grad()
def unsure_slopes(source: Pass, given: Tensors) -> Tensor | None:
    """Return where either slope of the activation is right, so that `grad_output` must be zero to judge."""
    # A saved output settles the slope.
    if "grad_output" not in given or "output" in given or source.norm.activation is None:
        return None
    family = ORACLES[source.planner].family
    inputs, norm = _as_forward(family, source.norm, given)
    floor = FLOOR * _sizes(family, inputs, norm, given)["output"]
    wide, wide_norm = FAMILY_RULES[family].in_float64(inputs, norm)
    return near_kinks(family, wide, wide_norm, floor)


def statistics(source: Pass, given: Tensors) -> dict[str, Tensor]:
    """Return the `mean` and `rstd` of a pass's input, as an earlier pass would have stored them."""
    family = ORACLES[source.planner].family
    norm = source.norm._replace(use_running_stats=False) if family is CHANNELS else source.norm
    return family.reference_statistics(family.inputs(recomputed(given)), norm)


def _compare(
    results: Tensors, plain: Tensors, exact: Tensors, sizes: _Sizes, rounded_once: bool = True
) -> list[Finding]:
    """Judge each result where PyTorch's is finite. Training with a loss scale overflows on purpose."""
    found = []
    for name, actual in results.items():
        ways = actual, plain[name].to(actual.dtype), exact[name]
        finite = ways[1].isfinite() & ways[2].isfinite()
        ours, theirs, wide = (each.where(finite, 0) for each in ways)
        finding = judge(name, ours, theirs, wide, FLOOR * sizes[name])
        if finding.passed and rounded_once and actual.itemsize == 2:
            # One row of padding has so large a gradient that its rounding would hide any error in the others.
            info = torch.finfo(actual.dtype)
            rounding = 2 * info.eps * wide.abs().clamp(min=info.tiny)
            ours, theirs = (((each - wide).abs() - rounding).clamp(min=0) for each in (ours, theirs))
            finding = judge(name, ours, theirs, wide.new_zeros(()), FLOOR * sizes[name])
        found.append(finding)
    return found


def _with_sums(sizes: _Sizes, given: Tensors, results: Tensors, exact: Tensors) -> _Sizes:
    """Return gradients' sizes, for sums whose terms share a sign, as a model's do and random ones do not."""
    found, count = dict(sizes), given["grad_output"].numel()
    for name, result in results.items():
        if 0 < result.numel() < count:
            found[name] *= math.sqrt(count / result.numel())
            found[name] += _EQUAL_TERMS * largest_finite(exact[name])
    return found


def _as_forward(family: Family, norm: Norm, given: Tensors) -> tuple[Tensors, Norm]:
    """Return the forward call that a later pass belongs to. Statistics that are given become running ones."""
    inputs, norm = family.untracked(family.inputs(recomputed(given)), norm)
    if family is CHANNELS and (norm.use_running_stats or "mean_dy" in given or "grad_output" not in given):
        running = {"running_mean": given["mean"][0], "running_var": given["rstd"][0] ** -2}
        return {**inputs, **running}, norm._replace(use_running_stats=True, eps=0.0)
    return inputs, norm


def _sizes(family: Family, inputs: Tensors, norm: Norm, given: Tensors) -> _Sizes:
    grads = [given.get("grad_output"), given.get("grad_sum")]
    terms = only(given, "sum", *SUM_TERMS) if "sum" in given else {}
    return FAMILY_RULES[family].term_sizes({**inputs, **terms}, norm, grads)


def _forward(family: Family, norm: Norm, given: Tensors, results: Tensors) -> list[Finding]:
    def expected(inputs: Tensors, norm: Norm) -> Tensors:
        moved = cloned(only(inputs, *RUNNING))
        found = family.reference_statistics(inputs, norm) | family.reference(inputs, norm)
        family.track({**inputs, **moved}, norm, found)
        return found | moved

    # A caller's buffer may have any dtype.
    norm = norm._replace(out_dtype=torch.float32)
    exact = expected(*FAMILY_RULES[family].in_float64(given, norm))
    return _compare(results, expected(given, norm), exact, _sizes(family, given, norm, {}))


def _row_forward(norm: Norm, given: Tensors, results: Tensors) -> list[Finding]:
    plain, unquantized = norm._replace(format=None), without(given, *QUANTIZING)
    floats = without(results, "data", "scale")
    found = _forward(ROWS, plain, unquantized, floats) if floats else []
    if norm.format is None:
        return found
    size = (
        0.0
        if len(unquantized) == 1 and norm.kind == "none" and not norm.packed
        else _sizes(ROWS, unquantized, plain, {})["output"]
    )
    floor = FLOOR * size * max(largest_finite(given.get("smooth_scale")), 1.0)
    return judge_quantized(results, given, norm, floor) + found


def _pair(pair: Pair, given: Tensors, results: Tensors) -> list[Finding]:
    first, second = map(_row_forward, pair, halves(given), halves(results))
    return first + [dataclasses.replace(each, name=f"second_{each.name}") for each in second]


def _backward(family: Family, norm: Norm, given: Tensors, results: Tensors) -> list[Finding]:
    trained = [name for name in only(given, *family.operands, "sum") if given[name].is_floating_point()]

    def expected(tensors: Tensors, norm: Norm) -> Tensors:
        leaves = {name: each.detach().requires_grad_(name in trained) for name, each in tensors.items()}
        found = family.reference_gradients(leaves, norm, [name.removeprefix("grad_") for name in results])
        return {f"grad_{name}": each for name, each in found.items()}

    wide, wide_norm = FAMILY_RULES[family].in_float64(family.inputs(recomputed(given)), norm)
    # A saved sum is already rounded.
    exact = expected(widened(given) | ({} if "sum" in given else only(wide, *given)), wide_norm)
    sizes = _sizes(family, *_as_forward(family, norm, given), given)
    return _compare(results, expected(given, norm), exact, _with_sums(sizes, given, results, exact))


def _without_autograd(norm: Norm, given: Tensors, results: Tensors) -> list[Finding]:
    # Here a gradient takes the dtype of its buffer.
    plain = row_reference.gradients_from_statistics({**given, **results}, norm)
    exact = row_reference.gradients_from_statistics(widened(given), norm)
    sizes = _sizes(ROWS, ROWS.inputs(given), norm, given)
    return _compare(results, plain, exact, _with_sums(sizes, given, results, exact))


def _share(norm: Norm, given: Tensors, results: Tensors) -> list[Finding]:
    ways = results, SHARE.reference(given, norm), SHARE.reference(widened(given), norm)
    columns = "count", "mean", "squares"
    actual, plain, exact = (dict(zip(columns, each["share"].T, strict=True)) for each in ways)
    sizes, count = _sizes(CHANNELS, given, norm, {}), largest_finite(exact["count"])
    return _compare(actual, plain, exact, {**sizes, "count": count, "squares": count * sizes["variance"]})


def _merge(norm: Norm, given: Tensors, results: Tensors) -> list[Finding]:
    plain, exact = (each | MERGE.reference(each, norm) for each in (cloned(given), widened(given)))
    # As in a whole norm, a mean that is large beside the deviation costs the variance its digits.
    mean = largest_finite(given["input"][..., 1])
    growth = 2 + mean * largest_finite(exact["rstd"])
    sizes = {name: mean + largest_finite(exact[name]) * growth for name in results}
    return _compare(results, plain, exact, sizes)


def _output(norm: Norm, given: Tensors, results: Tensors) -> list[Finding]:
    plain = OUTPUT.reference(given, norm)
    exact = OUTPUT.reference(widened(given), norm._replace(out_dtype=torch.float64))
    return _compare(results, plain, exact, _sizes(CHANNELS, *_as_forward(CHANNELS, norm, given), {}))


def _input_gradient(norm: Norm, given: Tensors, results: Tensors) -> list[Finding]:
    plain, exact = (INPUT_GRADIENT.reference(each, norm) for each in (given, widened(given)))
    sizes = _sizes(CHANNELS, *_as_forward(CHANNELS, norm, given), given)
    # Other ranks' gradients, which may be larger than this one's, are in the two means.
    others = sizes["rstd"] * (largest_finite(given["mean_dy"]) + largest_finite(given["mean_dy_xhat"]))
    return _compare(results, plain, exact, {"grad_input": sizes["grad_input"] + 2 * others})


def _gemm(gemm: Gemm, shape: tuple[int, ...], given: Tensors, results: Tensors) -> list[Finding]:
    exact, floor = gemms.exact(gemm, shape, list(given.values()))
    plain = {"output": gemm_reference.output(gemm, shape, list(given.values()))}
    return _compare(results, plain, {"output": exact}, {"output": floor / FLOOR}, rounded_once=False)


def _linear(norm: Norm, given: Tensors, results: Tensors) -> list[Finding]:
    return _gemm(*dequantized(norm, given), results)


def _dequantize(norm: Norm, given: Tensors, results: Tensors) -> list[Finding]:
    plain, exact = (DEQUANTIZE.reference(given, each) for each in (norm, norm._replace(dtype=torch.float64)))
    return _compare(results, plain, exact, {"output": largest_finite(exact["output"])})


def _fused_gemm(fused: op.Fused, given: Tensors, results: Tensors) -> list[Finding]:
    return _gemm(from_text(fused.text), fused.shape, given, results)


ORACLES: dict[Planner | None, Oracle] = {
    ROWS.plan_forward: Oracle("row norm, forward", ROWS, _row_forward),
    ROWS.plan_backward: Oracle("row norm, backward", ROWS, partial(_backward, ROWS)),
    PAIR.plan_forward: Oracle("two row norms", PAIR, _pair),
    passes.plan_from_statistics: Oracle("row norm, backward without autograd", ROWS, _without_autograd),
    CHANNELS.plan_forward: Oracle("channel norm, forward", CHANNELS, partial(_forward, CHANNELS)),
    CHANNELS.plan_backward: Oracle("channel norm, backward", CHANNELS, partial(_backward, CHANNELS)),
    SHARE.planner: Oracle("SyncBatchNorm, a rank's statistics", CHANNELS, _share),
    MERGE.planner: Oracle("SyncBatchNorm, merging ranks", CHANNELS, _merge),
    OUTPUT.planner: Oracle("SyncBatchNorm, output", CHANNELS, _output),
    INPUT_GRADIENT.planner: Oracle("SyncBatchNorm, input gradient", CHANNELS, _input_gradient),
    LINEAR.plan_forward: Oracle("linear", LINEAR, _linear),
    DEQUANTIZE.plan_forward: Oracle("dequantizing", DEQUANTIZE, _dequantize),
    op.plan_fused: Oracle("fused GEMM", None, _fused_gemm),
}
