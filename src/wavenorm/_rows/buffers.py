"""The shape, strides and dtype of everything that a row norm allocates for its caller."""

from collections.abc import Mapping

import torch

from wavenorm._layout import Spec, dense, dense_like, memory_order
from wavenorm._rows.norm import MODULATION, PARAMETERS, Request, RowNorm
from wavenorm._rows.problem import statistics_shape


def forward_outputs(norm: RowNorm, inputs: Mapping[str, Spec], statistics: bool) -> dict[str, Spec]:
    """Describe the output, the residual sum, and the statistics if backward will need them."""
    input = inputs["input"]
    outputs = {"output": dense_like(input, norm.out_dtype, norm.memory_format)}
    if "residual" in inputs:
        outputs["sum"] = dense_like(input, norm.sum_dtype, norm.memory_format)
    if statistics:
        outputs["rstd"] = dense(statistics_shape(input.shape, norm), torch.float32, input.device)
        if norm.centred:
            outputs["mean"] = outputs["rstd"]
    return outputs


def backward_outputs(norm: RowNorm, inputs: Mapping[str, Spec], request: Request) -> dict[str, Spec]:
    """Describe the gradients, each laid out like the input."""
    input = inputs["input"]
    outputs = {}
    for name, gradient in request.gradients().items():
        if name in PARAMETERS:
            outputs[gradient] = _in_column_order(name, inputs, norm)
        elif gradient != "grad_output":
            dtypes = {"input": request.input_dtype, "residual": request.residual_dtype}
            outputs[gradient] = dense_like(
                input, dtypes.get(name) or inputs[name].dtype, torch.preserve_format
            )
    return outputs


def parameter_copies(norm: RowNorm, inputs: Mapping[str, Spec]) -> dict[str, Spec]:
    """Describe copies of the parameters that the kernels would otherwise have to gather.

    A channels-last norm over (C, H, W) reads its input in memory order, so its weight follows.
    """
    input = inputs["input"]
    order = _column_order(input, norm)
    if order == sorted(order):
        return {}
    copies = {name: _in_column_order(name, inputs, norm) for name in PARAMETERS if name in inputs}
    return {name: copy for name, copy in copies.items() if copy.strides != inputs[name].strides}


def _column_order(input: Spec, norm: RowNorm) -> list[int]:
    """Return the normalized axes in the input's memory order, counted back from the last."""
    if norm.stop - norm.start == 1:
        return [-1]
    order = memory_order(input, torch.preserve_format)
    return [axis - norm.stop for axis in order if norm.start <= axis < norm.stop]


def _in_column_order(name: str, inputs: Mapping[str, Spec], norm: RowNorm) -> Spec:
    parameter, input = inputs[name], inputs["input"]
    rank, columns = len(parameter.shape), _column_order(input, norm)
    stop = norm.stop if name in MODULATION else rank
    order = [*range(stop - len(columns)), *range(stop, rank), *(stop + axis for axis in columns)]
    return dense(parameter.shape, parameter.dtype, parameter.device, order)
