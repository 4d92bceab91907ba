"""The row norms as routing sees them, and the schemas of their ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from wavenorm._routing.call import register
from wavenorm._routing.family import Family, Named
from wavenorm._rows import buffers, checks, planner, reference
from wavenorm._rows.norm import Inputs, Request, RowNorm

_NORM = (
    "bool centred, int start, int stop, int groups, float eps, float weight_offset, ScalarType? rounding, "
    "str? activation, ScalarType sum_dtype, ScalarType out_dtype, MemoryFormat memory_format"
)
_FORWARD = (
    f"(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? input_bias, {_NORM})"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
_BACKWARD = (
    "(Tensor grad_output, Tensor? grad_sum, Tensor input, Tensor? weight, Tensor? bias, Tensor? input_bias,"
    f" Tensor? mean, Tensor rstd, bool[] needed, ScalarType input_dtype, ScalarType? residual_dtype, {_NORM})"
    " -> Tensor[]"
)


def _autocast_op(centred: bool) -> str:
    return "aten::layer_norm" if centred else "aten::rms_norm"


def _result(tensors: Named) -> Any:
    return tensors["output"] if tensors["residual"] is None else (tensors["output"], tensors["sum"])


def _keep(
    tensors: Named, norm: RowNorm, needed: Sequence[bool]
) -> tuple[tuple[Any, ...], tuple[Any, ...], list[Any]]:
    """Keep the norm's input, which may be the sum, and its parameters and statistics."""
    input, residual = tensors["input"], tensors["residual"]
    mean = tensors["mean"] if norm.centred else None
    others = tensors["weight"], tensors["bias"], tensors["input_bias"], mean, tensors["rstd"]
    if residual is None:
        # With no sum among the results, None takes the place of its gradient.
        return (None, input, *others), (input.dtype, None), []
    needs = Inputs(*needed[: len(Inputs._fields)])
    constant = [] if needs.input or needs.residual or needs.input_bias else [tensors["sum"]]
    return (tensors["sum"], *others), (input.dtype, residual.dtype), constant


def _by_component(call: Callable[..., Any], inputs: Inputs[torch.Tensor], options: checks.Options) -> Any:
    """Normalize each component of a strided nested tensor as a batch of one."""
    terms = [inputs.input] if inputs.residual is None else [inputs.input, inputs.residual]
    results = []
    for components in zip(*(term.unbind() for term in terms), strict=True):
        input, residual = (*(component[None] for component in components), None)[:2]
        result = call((input, residual, *inputs[2:]), tuple(options))
        results.append((result,) if residual is None else result)
    nested = [
        torch.nested.as_nested_tensor([result[index][0] for result in results]) for index in range(len(terms))
    ]
    return nested[0] if inputs.residual is None else tuple(nested)


ROWS = Family(
    "row_norm",
    Inputs,
    checks.Options,
    RowNorm,
    Request,
    outputs=("output", "sum", "mean", "rstd"),
    backward_inputs=("grad_output", "grad_sum", "input", "weight", "bias", "input_bias", "mean", "rstd"),
    resolve=checks.resolve,
    check_against=checks.check_against,
    autocast_op=_autocast_op,
    result=_result,
    keep=_keep,
    forward_outputs=buffers.forward_outputs,
    backward_outputs=buffers.backward_outputs,
    plan_forward=planner.plan_forward,
    plan_backward=planner.plan_backward,
    reference=reference.row_norm,
    statistics=reference.statistics,
    gradients=reference.gradients,
    by_component=_by_component,
)
register(ROWS, _FORWARD, _BACKWARD)
