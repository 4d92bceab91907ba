"""Takes a call to the kernels, the operator or the reference.

`call` runs on every eager call, where making a NamedTuple shows in the host time. So an absent tensor may be
None, and the options are a bare tuple with the fields of the family's `options`.
"""

import contextlib
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
import torch.fx
from torch import is_grad_enabled

from wavenorm._core.errors import ArgumentError
from wavenorm._core.layout import Signature, from_signatures, metas_of, only, signatures, without
from wavenorm._dispatch import autograd, buffers, executables, modes, seeds, traced
from wavenorm._dispatch.family import FAMILIES, Family, Norm, Options, Tensors
from wavenorm._dispatch.known import Known
from wavenorm._runtime.cache import plan_cache
from wavenorm._runtime.torch_private import (
    DisableTorchFunction,
    any_autocast,
    is_jit_tracing,
    pytree,
    transformed,
)

# A call that is ready to run. It takes the tensors by name, and may add to them.
Run = Callable[[dict[str, Any]], Any]


def call(family: Family, tensors: dict[str, Any], options: tuple[Any, ...]) -> Any:
    """Compute a norm, and return its one result or a tuple of several."""
    given = {name: each for name, each in tensors.items() if each is not None}
    if modes.direct(values := given.values()):
        try:
            known = _known(family, options, is_grad_enabled(), given["input"].shape, *given)
            run = known.find(values) or _learn(known, family, given, options)
        except (AttributeError, KeyError, TypeError, RuntimeError):
            # A bad argument, an option that cannot be hashed, or a tensor that has no strides.
            run = None
        if run is not None:
            return run(given)
    return _call_indirect(family, tensors, family.options(*options))


@plan_cache
def _known(_family: Family, options: tuple[Any, ...], *_tensors: Any) -> Known[Run]:
    if any(isinstance(option, torch.Tensor) for option in pytree.tree_leaves(options)):
        raise TypeError("a tensor's value may change, so it cannot be part of a key")
    return Known()


def _learn(
    known: Known[Run], family: Family, tensors: dict[str, Any], options: tuple[Any, ...]
) -> Run | None:
    autocast = any_autocast() and _autocasts(family, options, tensors["input"].device)
    run = _prepare(family, options, autocast, trained_among(tensors), *signatures(tensors.items()))
    if run is not None:
        known.add(tensors.values(), run)
    return run


def trained_among(tensors: Tensors) -> tuple[str, ...]:
    """Name the tensors that autograd tracks here and now."""
    return tuple(name for name, each in tensors.items() if each.requires_grad) if is_grad_enabled() else ()


@plan_cache
def _prepare(
    family: Family, options: tuple[Any, ...], autocast: bool, trained: tuple[str, ...], *described: Signature
) -> Run | None:
    inputs = family.inputs(from_signatures(described))
    norm = family.resolve(family.options(*options), inputs, autocast)
    run = prepare(family, norm, trained, described)
    if run is not None and len(described) > len(inputs):
        return _checking_buffers(run, executables.buffer_check(family, norm, *described))
    return run


def _checking_buffers(run: Run, check: Callable[[Tensors], None]) -> Run:
    def checked(tensors: dict[str, Any]) -> Any:
        check(tensors)
        return run(tensors)

    return checked


def prepare(
    family: Family, norm: Norm, trained: Collection[str], described: Sequence[Signature]
) -> Run | None:
    """Plan a checked call, or return None if it cannot go straight to the kernels."""
    tensors = from_signatures(described)
    inputs, device = family.inputs(tensors), tensors["input"].device
    if family.is_random(norm) and "seed" not in inputs:
        run = prepare(family, norm, trained, [*described, *signatures([("seed", seeds.stand_in(device))])])
        return run and (lambda tensors: run({**tensors, "seed": seeds.draw(device)}))
    training = bool(trained) and family.differentiable(norm)
    if training and (family.plan_backward is None or any(name in family.constants for name in trained)):
        return None
    wanted = tuple((name, meta.dtype) for name, meta in inputs.items() if name in trained)
    executable = (
        executables.training(family, norm, wanted, *described)
        if training
        else executables.forward(family, norm, False, *described)
    )
    if isinstance(executable, str):
        return None
    results = operator.itemgetter(*family.results(norm, inputs))
    if not training:
        return lambda tensors: results(executable.run(tensors))
    record, names = autograd.record(family, norm, tensors), [*inputs, *without(tensors, *inputs)]
    # With one name, the getter would return no tuple.
    arguments = operator.itemgetter(*names) if len(names) > 1 else lambda tensors: (tensors["input"],)
    return lambda tensors: autograd.apply(*arguments(tensors), (record, executable, results, tensors))


def conformed(family: Family, tensors: Mapping[str, Any], options: Options) -> tuple[Tensors, Norm]:
    """Check a call. Return its operands in the shapes that the kernels take, and what it computes."""
    inputs = {
        name: each for name, each in family.inputs(tensors).items() if each is not None or name == "input"
    }
    for name, value in inputs.items():
        check_dense(name, value)
        if _is_ragged(value):
            raise ArgumentError(f"{name} must have one shape here, but it is a strided nested tensor")
    inputs = {**inputs, **family.flattened(inputs, options)}
    return inputs, family.resolve(options, inputs, _autocasts(family, options, inputs["input"].device))


def check_dense(name: str, value: object) -> None:
    """Raise unless an argument is a tensor that keeps all of its values, in memory that strides address."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, but got {type(value).__name__}")
    # A subclass may refuse the question, and a jagged tensor's components are strided.
    if not modes.overrides_functions(value) and value.layout not in (torch.strided, torch.jagged):
        raise ArgumentError(f"{name} must be strided, but its layout is {value.layout}; call its to_dense()")


def _autocasts(family: Family, options: tuple[Any, ...], device: torch.device) -> bool:
    """Return whether torch's own norm would give float32 here, under autocast."""
    return modes.autocasts_to_float32(family.autocast_op(options[0]), device)


def _call_indirect(family: Family, tensors: dict[str, Any], options: Options) -> Any:
    """Take any call, with no cache and no raw launch."""
    tensors = {name: each for name, each in tensors.items() if each is not None or name == "input"}
    for tensor in tensors.values():
        if isinstance(tensor, torch.fx.Proxy):
            arguments = (family.name, tensors, tuple(options))
            return tensor.tracer.create_proxy("call_function", _call_by_name, arguments, {})

    def again(others: Tensors) -> Any:
        return call(family, dict(others), tuple(options))

    if modes.only_sets_default_device(tensors.values()):
        with DisableTorchFunction():
            return again(tensors)
    given, found = without(tensors, *family.operands), None
    if not given and _is_ragged(tensors["input"]):
        found = family.by_component(again, tensors, options)
    if found is not None:
        return found
    inputs, norm = conformed(family, tensors, options)
    if family.is_random(norm) and "seed" not in inputs:
        inputs = family.inputs({**inputs, "seed": seeds.draw(inputs["input"].device)})
    if not given and any(map(modes.is_distributed, inputs.values())):
        found = family.by_shard(again, inputs, norm)
    elif not given and modes.needs_torchs_functions(inputs.values()):
        found = family.by_torch(inputs, norm)
    if found is not None:
        return found

    if given:
        _check_buffers(family, inputs, norm, given)
    with contextlib.nullcontext() if family.differentiable(norm) else torch.no_grad():
        results = _compute(family, inputs, norm, given)
    family.track(inputs, norm, results)
    names = family.results(norm, inputs)
    return results[names[0]] if len(names) == 1 else tuple(results[name] for name in names)


def _check_buffers(family: Family, inputs: Tensors, norm: Norm, given: Tensors) -> None:
    outputs = only(family.forward_outputs(norm, metas_of(inputs)), *family.results(norm, inputs))
    buffers.with_buffers(outputs, metas_of(given))
    buffers.check_dtypes(outputs, given)
    # The operator checks its own.
    if modes.have_addresses((tensors := {**inputs, **given}).values()):
        executables.buffer_check(family, norm, *signatures(tensors.items()))(tensors)


def _compute(family: Family, inputs: Tensors, norm: Norm, given: Tensors) -> dict[str, torch.Tensor]:
    tensors, device = [*inputs.values(), *given.values()], inputs["input"].device
    if not (transformed() or modes.disabled() or modes.needs_torchs_functions(tensors)):
        reason = modes.unsupported_subclass(tensors) or executables.refusal(norm, tensors, device)
        if (reason := reason or executables.gradient_refusal(family, norm, inputs)) is not None:
            modes.report_fallback(reason, device.type)
        elif given and _records_writes(tensors):
            return traced.forward_into(family, inputs, norm, given)
        else:
            return buffers.fill(traced.forward(family, *family.untracked(inputs, norm)), given)
    return buffers.fill(family.reference(inputs, norm), given)


def _records_writes(tensors: Sequence[torch.Tensor]) -> bool:
    """Return whether an operator may fill buffers. Autograd and `torch.jit.trace` would not see it do so."""
    tracked = is_grad_enabled() and any(each.requires_grad for each in tensors)
    return not tracked and (torch.compiler.is_compiling() or not is_jit_tracing())


def _call_by_name(name: str, tensors: Mapping[str, Any], options: tuple[Any, ...]) -> Any:
    """Stand for `call` in a graph of `torch.fx.symbolic_trace`, which can hold only plain values.

    Pickles store its path and the options by position, so those stay.
    """
    return call(FAMILIES[name], dict(tensors), options)


def _is_ragged(input: object) -> bool:
    """Return whether this is a nested tensor of the kind that has no shape."""
    return isinstance(input, torch.Tensor) and input.is_nested and input.layout == torch.strided
