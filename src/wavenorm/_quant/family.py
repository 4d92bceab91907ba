"""The quantizing forms as routing sees them, and the schema of their op."""

from typing import Any

from wavenorm._quant import buffers, checks, planner, reference
from wavenorm._quant.norm import RESULTS, Inputs, Options, QuantNorm
from wavenorm._routing.call import register
from wavenorm._routing.family import Family, Named, fill_buffers
from wavenorm._rows.family import INPUTS_SCHEMA, NORM_SCHEMA, ROWS

_FORWARD = (
    f"({INPUTS_SCHEMA}, Tensor? smooth_scale, Tensor? static_scale, Tensor? expert_ids, {NORM_SCHEMA},"
    " bool normalize, str code, int? group_size, str scale_dtype, str scale_layout, float? static_value,"
    " float? amax_limit, float qmax, bool keep_residual, bool keep_output)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)


def _result(tensors: Named) -> Any:
    return tensors["data"], tensors["scale"], tensors["sum"], tensors["output"]


QUANT = Family(
    name="row_norm_quant",
    inputs=Inputs,
    options=Options,
    norm=QuantNorm,
    outputs=RESULTS,
    resolve=checks.resolve,
    check_against=checks.check_against,
    autocast_op=ROWS.autocast_op,
    result=_result,
    forward_outputs=buffers.forward_outputs,
    plan_forward=planner.plan_forward,
    reference=reference.quantized,
    updated=RESULTS,
    track=fill_buffers,
)
register(QUANT, _FORWARD)
