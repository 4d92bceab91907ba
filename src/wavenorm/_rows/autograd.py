"""One backward formula, for eager calls and for the traced op."""

import functools
from collections.abc import Iterable, Sequence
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
    input, residual = tensors["input"], tensors["residual"]
    needed = ctx.needs_input_grad[:_INPUT_COUNT]
    ctx.problem = norm, (needed, input.dtype, None if residual is None else residual.dtype)
    ctx.set_materialize_grads(False)
    h = input if residual is None else tensors["sum"]
    mean = tensors["mean"] if norm.centred else None
    ctx.save_for_backward(h, tensors["weight"], tensors["bias"], tensors["input_bias"], mean, tensors["rstd"])
    if residual is None:
        return []
    needs = Inputs(*needed)
    return [] if needs.input or needs.residual or needs.input_bias else [h]


def _gradients(ctx: Any, grad_output: Gradient, grad_sum: Gradient) -> Iterable[Gradient]:
    """Return a gradient or None for each of `Inputs`."""
    norm, request = ctx.problem
    arguments = (grad_output, grad_sum, *ctx.saved_tensors)
    # The reference takes gradients that must be differentiable or batched, or that pass the norm by.
    special = grad_output is None or _C.is_grad_enabled() or _batched(grad_output, grad_sum)
    if not special and dispatch.direct(arguments):
        executable, names = _prepare(norm, request, *signatures(arguments))
        if not isinstance(executable, str):
            return map(executable.run(dict(zip(BACKWARD_INPUTS, arguments))).get, names)  # noqa: B905
    return _gradients_indirect(arguments, norm, Request(*request), special)


def _batched(grad_output: torch.Tensor, grad_sum: Gradient) -> bool:
    batched = _C._functorch.is_legacy_batchedtensor
    return not is_compiling() and (batched(grad_output) or (grad_sum is not None and batched(grad_sum)))


@functools.lru_cache(executables.CACHE_SIZE)
def _prepare(
    norm: RowNorm, fields: tuple[Any, ...], *described: Signature
) -> tuple[Executable | str, list[str]]:
    """Return the backward pass, and the name under which it leaves each input's gradient."""
    request = Request(*fields)
    names = [request.gradients().get(name, "") for name in Inputs._fields]
    return executables.backward(norm, request, *described), names


def _gradients_indirect(
    arguments: Sequence[Gradient], norm: RowNorm, request: Request, special: bool
) -> Iterable[Gradient]:
    """Take any backward pass, through the op or the reference."""
    tensors = {
        name: tensor for name, tensor in zip(BACKWARD_INPUTS, arguments, strict=True) if tensor is not None
    }
    dtypes = [tensor.dtype for tensor in tensors.values()]
    if "grad_output" not in tensors and "grad_sum" not in tensors:
        found = {}
    elif (
        special
        or dispatch.transformed()
        or dispatch.disabled()
        or executables.refusal(norm, dtypes, tensors["input"].device)
    ):
        found = reference.gradients(tensors, norm, request)
    else:
        results = torch.ops.wavenorm.row_norm_backward(*arguments, list(request.needed), *request[1:], *norm)
        by_name = dict(zip(ops.gradient_names(request), results, strict=True))
        found = {name: by_name[gradient] for name, gradient in request.gradients().items()}
    return map(found.get, Inputs._fields)


class RowNormFunction(torch.autograd.Function):
    """The eager path. It has no `setup_context`, which would cost 40 µs of host time a call."""

    @classmethod
    def run(cls, *arguments: Any) -> Any:
        """Do what `apply` does, less its search for `torch.func` wrappers, which never come here."""
        return super(torch.autograd.Function, cls).apply(*arguments)  # type: ignore[misc]

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        """Take the tensors of `Inputs`, then (the norm, its executable, those tensors by name)."""
        norm, executable, tensors = arguments[-1]
        executable.run(tensors)
        if constant := _save(ctx, tensors, norm):
            ctx.mark_non_differentiable(*constant)
        return tensors["output"] if tensors["residual"] is None else (tensors["output"], tensors["sum"])

    @staticmethod
    def backward(ctx: Any, grad_output: Gradient, grad_sum: Gradient = None) -> tuple[Gradient, ...]:
        """Return the gradients for `forward`'s arguments."""
        return *_gradients(ctx, grad_output, grad_sum), None


def _save_for_op(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    given, norm = ops.split_forward(inputs)
    tensors = {**given._asdict(), **dict(zip(ops.FORWARD_OUTPUTS, output, strict=True))}
    absent = [tensors["sum"]] if given.residual is None else []
    ctx.mark_non_differentiable(*_save(ctx, tensors, norm), *absent, tensors["mean"], tensors["rstd"])


def _op_backward(ctx: Any, grad_output: Gradient, grad_sum: Gradient, *_: Gradient) -> tuple[Gradient, ...]:
    from_sum = Request(*ctx.problem[1]).from_sum
    return *_gradients(ctx, grad_output, grad_sum if from_sum else None), *[None] * len(RowNorm._fields)


torch.library.register_autograd("wavenorm::row_norm", _op_backward, setup_context=_save_for_op)
