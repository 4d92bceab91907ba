"""One backward formula, for eager calls and for the traced op."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from wavenorm._layout import signature
from wavenorm._rows import executables, ops, reference
from wavenorm._rows.norm import BACKWARD_INPUTS, Inputs, Request, RowNorm
from wavenorm._runtime import dispatch
from wavenorm._runtime.launch import Executable

Gradient = torch.Tensor | None

_INPUT_COUNT = len(Inputs._fields)


def _save(ctx: Any, inputs: Inputs[torch.Tensor], norm: RowNorm, results: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    """Keep the norm's input, its parameters and the statistics. Return the outputs without gradient."""
    input, residual, weight, bias, input_bias = inputs
    needed = Inputs(*ctx.needs_input_grad[:_INPUT_COUNT])
    ctx.norm = norm
    ctx.request = Request(needed, input.dtype, None if residual is None else residual.dtype)
    ctx.set_materialize_grads(False)
    h = input if residual is None else results["sum"]
    ctx.save_for_backward(h, weight, bias, input_bias, results["mean"] if norm.centred else None, results["rstd"])
    return [] if residual is None or needed.input or needed.residual or needed.input_bias else [h]


def _gradients(ctx: Any, grad_output: Gradient, grad_sum: Gradient) -> list[Gradient]:
    """Return a gradient or None for each of `Inputs`."""
    norm, request = ctx.norm, ctx.request
    if grad_output is None and grad_sum is None:
        return [None] * _INPUT_COUNT
    arguments = (grad_output, grad_sum, *ctx.saved_tensors)
    tensors = {name: tensor for name, tensor in zip(BACKWARD_INPUTS, arguments, strict=True) if tensor is not None}
    found = None if _needs_reference(grad_output, grad_sum) else _run_kernels(tensors, arguments, norm, request)
    if found is None:
        found = reference.gradients(tensors, norm, request)
    return [found.get(name) for name in Inputs._fields]


def _needs_reference(grad_output: Gradient, grad_sum: Gradient) -> bool:
    """Return whether the gradients must be differentiable or batched, or only pass the norm by."""
    batched = torch._C._functorch.is_legacy_batchedtensor
    return (
        grad_output is None
        or torch.is_grad_enabled()
        or dispatch.transformed()
        or dispatch.disabled()
        or (not torch.compiler.is_compiling() and (batched(grad_output) or (grad_sum is not None and batched(grad_sum))))
    )


def _run_kernels(
    tensors: dict[str, torch.Tensor], arguments: Sequence[Gradient], norm: RowNorm, request: Request
) -> dict[str, torch.Tensor] | None:
    """Return the gradients by input name, or None if no kernel computes them."""
    if dispatch.observed(arguments):
        if executables.refusal(norm, [tensor.dtype for tensor in tensors.values()], tensors["input"].device):
            return None
        results = torch.ops.wavenorm.row_norm_backward(*arguments, list(request.needed), *request[1:], *norm)
        tensors = dict(zip(ops.gradient_names(request), results, strict=True))
    else:
        executable = executables.backward(norm, request, *map(signature, arguments))
        if isinstance(executable, str):
            dispatch.report_fallback(executable, tensors["input"].device.type)
            return None
        tensors = executable(tensors)
    return {name: tensors[gradient] for name, gradient in request.gradients().items()}


class RowNormFunction(torch.autograd.Function):
    """The eager path. It has no `setup_context`, which would cost 40 µs of host time a call."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        """Take the tensors of `Inputs`, the norm and its executable."""
        inputs: Inputs[torch.Tensor] = Inputs(*arguments[:_INPUT_COUNT])
        executable: Executable
        norm, executable = arguments[_INPUT_COUNT:]
        results = executable(inputs.present())
        ctx.mark_non_differentiable(*_save(ctx, inputs, norm, results))
        return results["output"] if inputs.residual is None else (results["output"], results["sum"])

    @staticmethod
    def backward(ctx: Any, grad_output: Gradient, grad_sum: Gradient = None) -> tuple[Gradient, ...]:
        """Return the gradients for `forward`'s arguments."""
        return *_gradients(ctx, grad_output, grad_sum), None, None


def _save_for_op(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    tensors, norm = ops.split_forward(inputs)
    results = dict(zip(ops.FORWARD_OUTPUTS, output, strict=True))
    absent = [results["sum"]] if tensors.residual is None else []
    ctx.mark_non_differentiable(*_save(ctx, tensors, norm, results), *absent, results["mean"], results["rstd"])


def _op_backward(ctx: Any, grad_output: Gradient, grad_sum: Gradient, *_: Gradient) -> tuple[Gradient, ...]:
    gradients = _gradients(ctx, grad_output, grad_sum if ctx.request.from_sum else None)
    return *gradients, *[None] * len(RowNorm._fields)


torch.library.register_autograd("wavenorm::row_norm", _op_backward, setup_context=_save_for_op)
