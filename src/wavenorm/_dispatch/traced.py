"""`torch.ops.wavenorm.fused`, which tracers record for any pass of any family, and its form with buffers."""

from collections.abc import Sequence

import torch

from wavenorm._core.errors import ArgumentError, FallbackError
from wavenorm._core.layout import Signature, metas_of, signatures
from wavenorm._dispatch import buffers, executables, modes
from wavenorm._dispatch.family import Family, Norm, Tensors, Wanted
from wavenorm._dispatch.spec import Spec, read, write
from wavenorm._runtime.cache import plan_cache
from wavenorm._runtime.launch import Executable
from wavenorm._runtime.torch_private import keep_offsets_in_inductor, replace_in_inductor

NAME, INTO = "wavenorm::fused", "wavenorm::fused_into"
# Its outputs' strides follow from its inputs', so a compiler must keep those.
TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_COMPILED = "wavenorm._dispatch.compiled"


def forward(family: Family, inputs: Tensors, norm: Norm) -> dict[str, torch.Tensor]:
    """Call the operator for a forward pass. Return its results and statistics by name."""
    return _call(Spec(family, norm, tuple(inputs), None), inputs)


def forward_into(family: Family, inputs: Tensors, norm: Norm, given: Tensors) -> dict[str, torch.Tensor]:
    """Call the operator that writes its results into buffers, which are allocated unless they are given."""
    outputs = family.forward_outputs(norm, metas_of(inputs))
    out = {
        name: given[name] if name in given else outputs[name].empty() for name in family.results(norm, inputs)
    }
    text = write(Spec(family, norm, tuple(inputs), None))
    torch.ops.wavenorm.fused_into(list(inputs.values()), list(out.values()), text)
    return out


def backward(family: Family, inputs: Tensors, norm: Norm, wanted: Wanted) -> dict[str, torch.Tensor]:
    """Call it for a backward pass. Return gradients by their operands' names."""
    found = {**inputs, **_call(Spec(family, norm, tuple(inputs), wanted), inputs)}
    return {name: found[grad] for name, grad in family.gradient_names(norm, inputs, wanted).items()}


def _call(spec: Spec, inputs: Tensors) -> dict[str, torch.Tensor]:
    names = spec.outputs()
    results = torch.ops.wavenorm.fused(list(inputs.values()), write(spec)) if names else ()
    return dict(zip(names, results, strict=False))


def padded(results: list[torch.Tensor]) -> list[torch.Tensor]:
    """Inductor's C++ wrapper crashes on a list of one, so that gets a tensor of no elements after it."""
    return [*results, nothing(results[0])] if len(results) == 1 else results


def nothing(like: torch.Tensor) -> torch.Tensor:
    """Return a tensor of no elements, since an operator cannot return None."""
    return like.new_empty(0, dtype=torch.float32)


def _by_name(spec: Spec, tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
    if len(tensors) != len(spec.inputs):
        raise ArgumentError(f"tensors must be {', '.join(spec.inputs)}, but there are {len(tensors)}")
    return dict(zip(spec.inputs, tensors))  # noqa: B905


@plan_cache
def prepare(text: str, *described: Signature) -> tuple[Executable | str, tuple[str, ...]]:
    """Return a call's pass or why it has none, and the names of its results."""
    family, norm, _, wanted = spec = read(text)
    if wanted is None:
        return executables.forward(family, norm, True, *described), spec.outputs()
    return executables.backward(family, norm, wanted, *described), spec.outputs()


def run(tensors: list[torch.Tensor], text: str) -> list[torch.Tensor]:
    """Do what the operator does on plain tensors."""
    family, norm, _, wanted = spec = read(text)
    inputs = _by_name(spec, tensors)
    executable, names = prepare(text, *signatures(inputs.items()))
    if isinstance(executable, Executable) and not (wanted is None and modes.is_disabled()):
        return padded([*map(executable.run(inputs).__getitem__, names)])
    if wanted is not None:
        raise FallbackError(
            f"the backward pass of {family.name} was traced for the kernels, but {executable}"
        )
    # A stored program may be loaded where the kernels cannot run.
    if not modes.disabled():
        modes.report_fallback(str(executable), tensors[0].device.type)
    found = family.reference_statistics(inputs, norm) | family.reference(inputs, norm)
    return padded([found[name] for name in names])


def run_into(tensors: list[torch.Tensor], out: list[torch.Tensor], text: str) -> None:
    """Do the same for the operator that takes buffers."""
    family, norm, names, _ = spec = read(text)
    if len(results := family.results(norm, names)) != len(out):
        raise ArgumentError(f"out must be {', '.join(results)}, but has {len(out)} tensors")
    given = {
        name: each.view(torch.uint8) if each.itemsize == 1 else each
        for name, each in zip(results, out, strict=True)
    }
    named = _by_name(spec, tensors) | given
    described = signatures(named.items())
    executable = executables.forward(family, norm, False, *described)
    executables.buffer_check(family, norm, *described)(named)
    if isinstance(executable, Executable) and not modes.is_disabled():
        executable.run(named)
    else:
        buffers.fill(dict(zip(results, run(tensors, text), strict=False)), given)


def _fake(tensors: list[torch.Tensor], text: str) -> list[torch.Tensor]:
    # Inductor takes seconds to import, but it calls this before it writes any code for the operator.
    replace_in_inductor(torch.ops.wavenorm.fused.default, _COMPILED, "call_site")
    family, norm, _, wanted = spec = read(text)
    inputs = metas_of(_by_name(spec, tensors))
    outputs = (
        family.forward_outputs(norm, inputs)
        if wanted is None
        else family.backward_outputs(norm, inputs, wanted)
    )
    return padded([outputs[name].empty() for name in spec.outputs()])


def _fake_into(_tensors: list[torch.Tensor], _out: list[torch.Tensor], _text: str) -> None:
    replace_in_inductor(torch.ops.wavenorm.fused_into.default, _COMPILED, "call_site_into")
    keep_offsets_in_inductor()


torch.library.define(NAME, "(Tensor[] tensors, str spec) -> Tensor[]", tags=TAGS)
torch.library.impl(NAME, "default", run)
torch.library.register_fake(NAME, _fake)
torch.library.define(INTO, "(Tensor[] tensors, Tensor(a!)[] out, str spec) -> ()", tags=TAGS)
torch.library.impl(INTO, "default", run_into)
torch.library.register_fake(INTO, _fake_into)
