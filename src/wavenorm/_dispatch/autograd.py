"""One backward formula, for eager calls and for the operator."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import is_grad_enabled
from torch.compiler import is_compiling

from wavenorm._core.errors import ArgumentError
from wavenorm._core.layout import Signature, only, present, signatures, without
from wavenorm._dispatch import executables, modes, spec, traced
from wavenorm._dispatch.family import Family, Norm, Tensors, Wanted
from wavenorm._dispatch.known import Known
from wavenorm._runtime.cache import plan_cache
from wavenorm._runtime.launch import Executable
from wavenorm._runtime.torch_private import is_legacy_batched, transformed

Gradient = torch.Tensor | None


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Record:
    """What autograd needs to know of a call. Equal calls share one, since an identity is quick to hash."""

    family: Family
    norm: Norm
    # Autograd's arguments are the operands, here with their dtypes, and then the caller's buffers.
    operands: Wanted
    buffers: tuple[str, ...]
    # Backward reads the results' gradients, and then the saved tensors.
    read: tuple[str, ...]
    saved: tuple[str, ...]
    # How many of the first operands a returned sum depends on.
    terms: int


def record(family: Family, norm: Norm, tensors: Mapping[str, Any]) -> Record:
    """Describe a call on these tensors, or on their metas."""
    inputs = family.inputs(tensors)
    operands = tuple((name, each.dtype) for name, each in inputs.items())
    return _record(family, norm, operands, tuple(without(tensors, *inputs)))


@plan_cache
def _record(family: Family, norm: Norm, operands: Wanted, buffers: tuple[str, ...]) -> Record:
    names = dict(operands)
    results, read = family.results(norm, names), family.backward_inputs(norm, names)
    terms = sum(name in family.sum_terms for name in names) if "sum" in results else 0
    return Record(family, norm, operands, buffers, read, read[len(results) :], terms)


class _Problem(NamedTuple):
    """A record that keeps only what the `needed` gradients read, and the backward passes that it has run."""

    record: Record
    needed: tuple[bool, ...]
    # Each with the name of each argument's gradient. Calls in which the sum has no gradient come second.
    known: tuple[Known[tuple[Executable, list[str]]], ...]
    # Whether the input's gradient is written over the output's.
    in_place: bool = False


@plan_cache
def _problem(record: Record, needed: tuple[bool, ...], _forward: object) -> _Problem:
    spared = record.family.spared(record.norm, dict(record.operands), dict(_wanted(record, needed)))
    read, saved = (
        tuple(name for name in names if name not in spared) for names in (record.read, record.saved)
    )
    return _Problem(dataclasses.replace(record, read=read, saved=saved), needed, (Known(), Known()))


def overwrite_gradient(output: torch.Tensor) -> None:
    """Let an elementwise call's backward pass overwrite this result's gradient, which nothing else holds.

    The call's input must have the result's shape.
    """
    ctx: Any = output.grad_fn
    problem = getattr(ctx, "problem", None)
    if problem is not None and problem.needed[0] and problem.record.operands[0][1] == output.dtype:
        ctx.problem = _in_place(problem)


@plan_cache
def _in_place(problem: _Problem) -> _Problem:
    return problem._replace(known=(Known(),), in_place=True)


def _save(
    ctx: Any, record: Record, tensors: Tensors, needed: tuple[bool, ...], forward: object
) -> list[torch.Tensor]:
    """Keep what backward needs. Return the results that have no gradient. `forward` stands for the shapes."""
    ctx.problem = _problem(record, needed, forward)
    record = ctx.problem.record
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*map(tensors.__getitem__, record.saved))
    return [tensors["sum"]] if record.terms and not any(needed[: record.terms]) else []


def _backward(ctx: Any, *grads: Gradient) -> tuple[Gradient, ...]:
    """Return a gradient or None for each argument of the forward pass.

    This runs on autograd's thread, where every line of Python costs several times its usual time.
    """
    record, needed, known, in_place = ctx.problem
    tensors = dict(zip(record.read, grads + ctx.saved_tensors))  # noqa: B905
    if unused := grads[-1] is None:
        del tensors[record.read[len(grads) - 1]]
    if grads[0] is not None and not is_grad_enabled() and modes.direct(values := tensors.values()):
        if in_place:
            tensors["grad_input"] = grads[0]
        try:
            found = known[unused].find(values) or _learn(known[unused], record, needed, tensors)
        except RuntimeError:
            # A batched gradient has no memory of its own. Any other fault comes up again below.
            found = None
        if found is not None:
            return tuple(map(found[0].run(tensors).get, found[1]))
        tensors.pop("grad_input", None)
    gradients = _backward_indirect(record, present(tensors), _wanted(record, needed), grads)
    return tuple(map(gradients.get, _argument_names(record, needed)))


def _learn(
    known: Known[tuple[Executable, list[str]]], record: Record, needed: tuple[bool, ...], tensors: Tensors
) -> tuple[Executable, list[str]] | None:
    executable, written = _prepare(record, needed, *signatures(tensors.items()))
    if isinstance(executable, str):
        return None
    known.add(tensors.values(), (executable, written))
    return executable, written


def _wanted(record: Record, needed: Sequence[bool]) -> Wanted:
    return tuple(each for each, flag in zip(record.operands, needed, strict=False) if flag)


def _argument_names(record: Record, needed: Sequence[bool]) -> list[str]:
    """Name the forward pass's arguments. Those after its operands have no name."""
    return [name for name, _ in record.operands] + [""] * (len(needed) - len(record.operands))


@plan_cache
def _prepare(
    record: Record, needed: tuple[bool, ...], *described: Signature
) -> tuple[Executable | str, list[str]]:
    """Return the backward pass, and the name of each argument's gradient."""
    family, norm, wanted = record.family, record.norm, _wanted(record, needed)
    names = family.gradient_names(norm, record.read, wanted)
    written = [names.get(name, "") for name in _argument_names(record, needed)]
    return executables.backward(family, norm, wanted, *described), written


def _backward_indirect(
    record: Record, tensors: Tensors, wanted: Wanted, grads: Sequence[Gradient]
) -> dict[str, torch.Tensor]:
    """Take any backward pass, through the operator or the reference. Return gradients by operand."""
    family, norm, given = record.family, record.norm, [grad for grad in grads if grad is not None]
    if not given:
        return {}
    # The reference takes gradients that pass the norm by, or must be differentiable or batched.
    if (
        "grad_output" not in tensors
        or family.plan_backward is None
        or is_grad_enabled()
        or transformed()
        or (not is_compiling() and any(map(is_legacy_batched, given)))
        or modes.disabled()
        or executables.refusal(norm, tensors.values(), given[0].device)
    ):
        return family.reference_gradients(tensors, norm, dict(wanted))
    return traced.backward(family, tensors, norm, wanted)


class NormFunction(torch.autograd.Function):
    """The eager path. It has no `setup_context`, which would cost 40 µs of host time a call."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        """Take a call's tensors, then (its record, its pass, a getter of results, the tensors by name)."""
        record, executable, results, tensors = arguments[-1]
        executable.run(tensors)
        if record.buffers:
            ctx.mark_dirty(*map(tensors.get, record.buffers))
        if constant := _save(ctx, record, tensors, ctx.needs_input_grad, executable):
            ctx.mark_non_differentiable(*constant)
        return results(tensors)

    backward = staticmethod(_backward)


# `NormFunction.apply`, less its search for `torch.func` wrappers, which never come this way.
apply = super(torch.autograd.Function, NormFunction).apply


def _save_traced(ctx: Any, inputs: tuple[list[torch.Tensor], str], output: list[torch.Tensor]) -> None:
    arguments, call = inputs[0], spec.read(inputs[1])
    ctx.results, ctx.names = 0, call.inputs
    if call.wanted is not None:
        return
    if not call.family.differentiable(call.norm):
        ctx.mark_non_differentiable(*output)
        return
    tensors = dict(zip(call.inputs, arguments, strict=True))
    found = record(call.family, call.norm, tensors)
    for name, tensor in only(tensors, *call.family.constants).items():
        if tensor.requires_grad:
            raise ArgumentError(f"{name} requires a gradient, but did not when this graph was traced")
    needed = tuple(tensors[name].requires_grad for name, _ in found.operands)
    ctx.results = len(found.read) - len(found.saved)
    constant = _save(ctx, found, tensors | dict(zip(call.outputs(), output, strict=False)), needed, None)
    ctx.mark_non_differentiable(*constant, *output[ctx.results :])


def _backward_traced(ctx: Any, grads: list[Gradient]) -> tuple[list[Gradient], None]:
    if not ctx.results:
        raise ArgumentError(
            "a traced backward pass has no gradient of its own; trace the double backward too"
        )
    found = dict(zip(_argument_names(*ctx.problem[:2]), _backward(ctx, *grads[: ctx.results]), strict=True))
    return [found[name] for name in ctx.names], None


torch.library.register_autograd(traced.NAME, _backward_traced, setup_context=_save_traced)
