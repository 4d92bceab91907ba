"""The row norms as routing sees them, and the schemas of their ops."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from wavenorm._routing.call import register
from wavenorm._routing.family import Named, TrainableFamily, present
from wavenorm._rows import buffers, checks, planner, reference
from wavenorm._rows.norm import PARAMETERS, Inputs, Request, RowNorm
from wavenorm._rows.sharded import by_shard

_OTHERS = (*PARAMETERS, "gate", "post_residual")
_OTHERS_SCHEMA = ", ".join(f"Tensor? {name}" for name in _OTHERS)
INPUTS_SCHEMA = f"Tensor input, Tensor? residual, {_OTHERS_SCHEMA}"
NORM_SCHEMA = (
    "bool centred, int start, int stop, int groups, float eps, float weight_offset, ScalarType? rounding, "
    "str? activation, bool gate_first, str gate_activation, ScalarType sum_dtype, ScalarType out_dtype, "
    "MemoryFormat memory_format"
)
_FORWARD = f"({INPUTS_SCHEMA}, {NORM_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)"
_BACKWARD = (
    f"(Tensor grad_output, Tensor? grad_sum, Tensor input, {_OTHERS_SCHEMA}, Tensor? mean, Tensor rstd,"
    f" bool[] needed, ScalarType input_dtype, ScalarType? residual_dtype, bool bends, {NORM_SCHEMA})"
    " -> Tensor[]"
)
_get_kept = operator.itemgetter(*PARAMETERS, "gate")


def _autocast_op(centred: bool) -> str:
    return "aten::layer_norm" if centred else "aten::rms_norm"


def _result(tensors: Named) -> Any:
    return tensors["output"] if tensors["residual"] is None else (tensors["output"], tensors["sum"])


def _keep(
    tensors: Named, norm: RowNorm, needed: Sequence[bool]
) -> tuple[tuple[Any, ...], tuple[Any, ...], list[Any]]:
    """Keep the norm's input, which may be the sum, its statistics and the other inputs that matter."""
    input, residual = tensors["input"], tensors["residual"]
    mean = tensors["mean"] if norm.centred else None
    bends = norm.bends(tensors["gate"] is not None)
    others = *_get_kept(tensors), tensors["post_residual"] if bends else None, mean, tensors["rstd"]
    if residual is None:
        # With no sum among the results, None takes the place of its gradient.
        return (None, input, *others), (input.dtype, None, bends), []
    needs = Inputs(*needed[: len(Inputs._fields)])
    constant = [] if needs.input or needs.residual or needs.input_bias else [tensors["sum"]]
    return (tensors["sum"], *others), (input.dtype, residual.dtype, bends), constant


def _by_component(call: Callable[..., Any], inputs: Inputs[torch.Tensor], options: checks.Options) -> Any:
    """Normalize each component of a strided nested tensor as a batch of one."""
    ragged = {name: each.unbind() for name, each in present(inputs._fields, inputs).items() if each.is_nested}
    results = []
    for components in zip(*ragged.values(), strict=True):
        batch = {name: component[None] for name, component in zip(ragged, components, strict=True)}
        result = call(tuple(inputs._replace(**batch)), tuple(options))
        results.append((result,) if inputs.residual is None else result)
    nested = [
        torch.nested.as_nested_tensor([batch[0] for batch in each]) for each in zip(*results, strict=True)
    ]
    return nested[0] if inputs.residual is None else tuple(nested)


ROWS = TrainableFamily(
    name="row_norm",
    inputs=Inputs,
    options=checks.Options,
    norm=RowNorm,
    request=Request,
    outputs=("output", "sum", "mean", "rstd"),
    backward_inputs=("grad_output", "grad_sum", "input", *_OTHERS, "mean", "rstd"),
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
    by_shard=by_shard,
)
register(ROWS, _FORWARD, _BACKWARD)
