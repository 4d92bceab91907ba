"""One backward formula, for eager calls and for the traced op."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import _C
from torch.compiler import is_compiling

from wavenorm._layout import Signature, signatures
from wavenorm._rows import executables, ops, reference
from wavenorm._rows.norm import BACKWARD_INPUTS, Inputs, Request, RowNorm
from wavenorm._runtime import dispatch
from wavenorm._runtime.launch import Executable, Tensors

Gradient = torch.Tensor | None

_INPUT_COUNT = len(Inputs._fields)


def _save(ctx: Any, tensors: Tensors, norm: RowNorm) -> list[torch.Tensor]:
    """Keep the norm's input, its parameters and the statistics. Return the constant outputs."""
    h, residual, needed = tensors["input"], tensors["residual"], ctx.needs_input_grad
    ctx.set_materialize_grads(False)
    constant = []
    if residual is None:
        ctx.problem = norm, needed, h.dtype, None
    else:
        ctx.problem = norm, needed, h.dtype, residual.dtype
        h, needs = tensors["sum"], Inputs(*needed[:_INPUT_COUNT])
        constant = [] if needs.input or needs.residual or needs.input_bias else [h]
    mean = tensors["mean"] if norm.centred else None
    ctx.save_for_backward(h, tensors["weight"], tensors["bias"], tensors["input_bias"], mean, tensors["rstd"])
    return constant


def _unpack(problem: tuple[Any, ...]) -> tuple[RowNorm, Request]:
    norm, needed, *dtypes = problem
    return norm, Request(needed[:_INPUT_COUNT], *dtypes)


def _backward(ctx: Any, grad_output: Gradient, grad_sum: Gradient = None) -> tuple[Gradient, ...]:
    """Return a gradient or None for each argument of `RowNormFunction.forward`.

    This runs on autograd's thread, where every line of Python costs several times its usual time.
    """
    arguments = (grad_output, grad_sum, *ctx.saved_tensors)
    if grad_output is not None and not _C.is_grad_enabled() and dispatch.direct(arguments):
        try:
            executable, names = _prepare(ctx.problem, *signatures(arguments))
        except RuntimeError:
            # A batched gradient has no memory of its own. Any other fault comes up again below.
            executable = None
        if type(executable) is Executable:
            return tuple(map(executable.run(dict(zip(BACKWARD_INPUTS, arguments))).get, names))  # noqa: B905
    found = _backward_indirect(arguments, *_unpack(ctx.problem))
    return *map(found.get, Inputs._fields), None


@functools.lru_cache(executables.CACHE_SIZE)
def _prepare(problem: tuple[Any, ...], *described: Signature) -> tuple[Executable | str, list[str]]:
    """Return the backward pass, and the name under which it leaves each argument's gradient."""
    norm, request = _unpack(problem)
    names = [request.gradients().get(name, "") for name in Inputs._fields]
    return executables.backward(norm, request, *described), [*names, ""]


def _backward_indirect(
    arguments: Sequence[Gradient], norm: RowNorm, request: Request
) -> dict[str, torch.Tensor]:
    """Take any backward pass, through the op or the reference. Return gradients by input name."""
    tensors = {
        name: tensor for name, tensor in zip(BACKWARD_INPUTS, arguments, strict=True) if tensor is not None
    }
    grads = [tensors[name] for name in ("grad_output", "grad_sum") if name in tensors]
    if not grads:
        return {}
    # The reference takes gradients that pass the norm by, or must be differentiable or batched.
    if (
        "grad_output" not in tensors
        or torch.is_grad_enabled()
        or dispatch.transformed()
        or (not is_compiling() and any(map(_C._functorch.is_legacy_batchedtensor, grads)))
        or dispatch.disabled()
        or executables.refusal(norm, [tensor.dtype for tensor in tensors.values()], tensors["input"].device)
    ):
        return reference.gradients(tensors, norm, request)
    results = torch.ops.wavenorm.row_norm_backward(*arguments, list(request.needed), *request[1:], *norm)
    by_name = dict(zip(ops.gradient_names(request), results, strict=True))
    return {name: by_name[gradient] for name, gradient in request.gradients().items()}


class RowNormFunction(torch.autograd.Function):
    """The eager path. It has no `setup_context`, which would cost 40 µs of host time a call."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        """Take the tensors of `Inputs`, then (the norm, its executable, those tensors by name)."""
        norm, executable, tensors = arguments[-1]
        executable.run(tensors)
        if constant := _save(ctx, tensors, norm):
            ctx.mark_non_differentiable(*constant)
        return tensors["output"] if tensors["residual"] is None else (tensors["output"], tensors["sum"])

    backward = staticmethod(_backward)


# `RowNormFunction.apply`, less its search for `torch.func` wrappers, which never come this way.
apply = super(torch.autograd.Function, RowNormFunction).apply


def _save_for_op(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    given, norm = ops.split_forward(inputs)
    tensors = {**given._asdict(), **dict(zip(ops.FORWARD_OUTPUTS, output, strict=True))}
    absent = [tensors["sum"]] if given.residual is None else []
    ctx.mark_non_differentiable(*_save(ctx, tensors, norm), *absent, tensors["mean"], tensors["rstd"])


def _op_backward(ctx: Any, grad_output: Gradient, grad_sum: Gradient, *_: Gradient) -> tuple[Gradient, ...]:
    gradients = _backward(ctx, grad_output, grad_sum if _unpack(ctx.problem)[1].from_sum else None)
    return *gradients[:_INPUT_COUNT], *[None] * len(RowNorm._fields)


torch.library.register_autograd("wavenorm::row_norm", _op_backward, setup_context=_save_for_op)
