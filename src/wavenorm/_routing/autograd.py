"""One backward formula, for eager calls and for the traced ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import _C
from torch.compiler import is_compiling

from wavenorm._layout import Signature, signatures
from wavenorm._routing import executables, ops
from wavenorm._routing.caches import plan_cache
from wavenorm._routing.family import Named, Norm, Request, TrainableFamily, op_fields, present
from wavenorm._runtime import dispatch
from wavenorm._runtime.launch import Executable

Gradient = torch.Tensor | None


def _save(ctx: Any, family: TrainableFamily, tensors: Named, norm: Norm) -> list[torch.Tensor]:
    """Keep what backward needs. Return the results that have no gradient."""
    needed = ctx.needs_input_grad
    saved, details, constant = family.keep(tensors, norm, needed)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*saved)
    ctx.problem = family, norm, needed, details
    return constant


def _unpack(problem: tuple[Any, ...]) -> tuple[TrainableFamily, Norm, Request]:
    family, norm, needed, details = problem
    return family, norm, family.request(needed[: op_fields(family.inputs)], *details)


def _backward(ctx: Any, *grads: Gradient) -> tuple[Gradient, ...]:
    """Return a gradient or None for each argument of the forward pass.

    This runs on autograd's thread, where every line of Python costs several times its usual time.
    """
    arguments = grads + ctx.saved_tensors
    if grads[0] is not None and not _C.is_grad_enabled() and dispatch.direct(arguments):
        try:
            executable, read, written = _prepare(ctx.problem, *signatures(arguments))
        except RuntimeError:
            # A batched gradient has no memory of its own. Any other fault comes up again below.
            executable = None
        if type(executable) is Executable:
            return tuple(map(executable.run(dict(zip(read, arguments))).get, written))  # noqa: B905
    family, norm, request = _unpack(ctx.problem)
    found = _backward_indirect(family, present(family.backward_inputs, arguments), grads, norm, request)
    return tuple(map(found.get, _argument_names(ctx.problem)))


def _argument_names(problem: tuple[Any, ...]) -> list[str]:
    """Name the forward pass's arguments. Those after its tensors have no name."""
    family, _, needed, _ = problem
    names = family.inputs._fields[: op_fields(family.inputs)]
    return [*names, *[""] * (len(needed) - len(names))]


@plan_cache
def _prepare(
    problem: tuple[Any, ...], *described: Signature
) -> tuple[Executable | str, Sequence[str], Sequence[str]]:
    """Return the backward pass, the names that it reads, and that of each argument's gradient."""
    family, norm, request = _unpack(problem)
    written = [request.gradients().get(name, "") for name in _argument_names(problem)]
    return executables.backward(family, norm, request, *described), family.backward_inputs, written


def _backward_indirect(
    family: TrainableFamily, tensors: Named, grads: Sequence[Gradient], norm: Norm, request: Request
) -> dict[str, torch.Tensor]:
    """Take any backward pass, through the op or the reference. Return gradients by input name."""
    given = [grad for grad in grads if grad is not None]
    if not given:
        return {}
    # The reference takes gradients that pass the norm by, or must be differentiable or batched.
    if (
        "grad_output" not in tensors
        or torch.is_grad_enabled()
        or dispatch.transformed()
        or (not is_compiling() and any(map(_C._functorch.is_legacy_batchedtensor, given)))
        or dispatch.disabled()
        or executables.refusal(norm, tensors.values(), tensors["input"].device)
    ):
        return family.gradients(tensors, norm, request)
    return ops.backward(family, tensors, request, norm)


class NormFunction(torch.autograd.Function):
    """The eager path. It has no `setup_context`, which would cost 40 µs of host time a call."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        """Take a family's inputs, then (the family, the norm, its executable, those inputs by name)."""
        family, norm, executable, tensors = arguments[-1]
        executable.run(tensors)
        if family.overwritten:
            ctx.mark_dirty(*map(tensors.get, family.overwritten))
        if constant := _save(ctx, family, tensors, norm):
            ctx.mark_non_differentiable(*constant)
        return family.result(tensors)

    backward = staticmethod(_backward)


# `NormFunction.apply`, less its search for `torch.func` wrappers, which never come this way.
apply = super(torch.autograd.Function, NormFunction).apply


def attach(family: TrainableFamily) -> None:
    """Give a family's forward op its gradient."""

    def save(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        given, norm = ops.split_forward(family, inputs)
        tensors = {**given._asdict(), **dict(zip(family.outputs, output, strict=True))}
        result = family.result(tensors)
        ctx.results = len(result) if isinstance(result, tuple) else 1
        ctx.mark_non_differentiable(*_save(ctx, family, tensors, norm), *output[ctx.results :])

    def backward(ctx: Any, *grads: Gradient) -> tuple[Gradient, ...]:
        count = op_fields(family.inputs)
        return *_backward(ctx, *grads[: ctx.results])[:count], *[None] * op_fields(family.norm)

    torch.library.register_autograd(f"wavenorm::{family.name}", backward, setup_context=save)
