"""What a family of norms supplies, so that the eager call, autograd and the operator are written once."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias, TypeVar

import torch

from wavenorm._core.layout import Metas, only, without
from wavenorm._core.operands import gradients
from wavenorm._core.schedule import Pass, Planner
from wavenorm._dispatch.buffers import with_buffers

# Instances of the two NamedTuples that each family defines.
Options: TypeAlias = Any
Norm: TypeAlias = Any
Tensors = Mapping[str, torch.Tensor]
# The operands that need a gradient, each with its dtype.
Wanted = tuple[tuple[str, torch.dtype], ...]

FAMILIES: dict[str, "Family"] = {}

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Family:
    """Functions that share kernels. All take tensors by name, and the first is "input".

    A tensor that is named like a result is the caller's buffer for that result.
    """

    # Stored graphs hold it.
    name: str
    # The names of its operands, in the order of the computation.
    operands: Collection[str]
    # The types of a call's other arguments as the user gave them, and of what the call computes.
    options: Any
    norm: Any

    # Check a call, on tensors or their metas, given whether autocast would make it float32.
    resolve: Callable[[Options, Mapping[str, Any], bool], Norm]
    # Check a pass's inputs against a norm that was resolved earlier, for other shapes perhaps.
    check: Callable[[Norm, Metas], None]
    # The ATen op whose autocast rule applies, from the first option.
    autocast_op: Callable[[Any], str]
    # Given the operands that are present, name the caller's results, and forward's other outputs.
    results: Callable[[Norm, Collection[str]], tuple[str, ...]] = lambda _norm, _present: ("output",)
    statistics: Callable[[Norm, Collection[str]], tuple[str, ...]] = lambda _norm, _present: ()
    # Describe those, and possibly more.
    forward_outputs: Callable[[Norm, Metas], Metas]
    plan_forward: Planner

    # For each result, the operands that its buffer may be.
    aliases: Mapping[str, Collection[str]] = dataclasses.field(default_factory=dict)
    # Whether it takes the operand "seed".
    is_random: Callable[[Norm], bool] = lambda _norm: False
    differentiable: Callable[[Norm], bool] = lambda _norm: True
    # Name the operands, results and statistics that backward reads.
    saved: Callable[[Norm, Collection[str]], list[str]] = lambda _norm, present: list(present)
    # Name those of them that autograd need not keep, given the operands that want a gradient.
    spared: Callable[[Norm, Collection[str], Collection[str]], Collection[str]] = lambda *_: ()
    # The operands to which no kernel gives a gradient.
    constants: Collection[str] = ()
    # The operands that a result named "sum" depends on.
    sum_terms: Collection[str] = ()
    # Given backward's inputs, map each operand whose gradient is some other tensor to that tensor's name.
    shared_gradients: Callable[[Norm, Collection[str], Wanted], dict[str, str]] = lambda *_: {}
    # Describe the other gradients. Without a planner for them, the reference gives them all.
    backward_outputs: Callable[[Norm, Metas, Wanted], Metas] = lambda *_: {}
    plan_backward: Planner | None = None

    # In plain PyTorch: the results, the statistics, and the gradients of some operands by their names.
    reference: Callable[[Tensors, Norm], dict[str, torch.Tensor]]
    reference_statistics: Callable[[Tensors, Norm], dict[str, torch.Tensor]] = lambda *_: {}
    reference_gradients: Callable[[Tensors, Norm, Collection[str]], dict[str, torch.Tensor]]

    # Kernels update running statistics themselves. The operator is pure, so it gets a call that leaves them
    # out, and `track` does it from the results of the operator or the reference.
    untracked: Callable[[Mapping[str, Any], Norm], tuple[Mapping[str, Any], Norm]] = lambda *call: call
    track: Callable[[Tensors, Norm, Tensors], None] = lambda *_: None

    # Reshape any tensors that torch takes in more shapes than the kernels do.
    flattened: Callable[[Tensors, Options], Tensors] = lambda *_: {}
    # Each of the rest returns None where it does not apply.
    # Make a checked call with torch's own function.
    by_torch: Callable[[Tensors, Norm], torch.Tensor | None] = lambda *_: None
    # Take a strided nested tensor or DTensors, by calling the given function on plain tensors.
    by_component: Callable[[Callable[[Tensors], Any], Tensors, Options], Any] = lambda *_: None
    by_shard: Callable[[Callable[[Tensors], Any], Tensors, Norm], Any] = lambda *_: None

    def __post_init__(self) -> None:
        FAMILIES[self.name] = self

    def inputs(self, tensors: Mapping[str, _T]) -> dict[str, _T]:
        """Return the operands among some tensors, in order."""
        return only(tensors, *self.operands)

    def forward_pass(self, norm: Norm, tensors: Metas, statistics: bool) -> Pass:
        """Check and describe a forward pass, which stores its statistics if they are asked for."""
        inputs = self.inputs(tensors)
        self.check(norm, inputs)
        names = self.results(norm, inputs) + (self.statistics(norm, inputs) if statistics else ())
        outputs = only(self.forward_outputs(norm, inputs), *names)
        return Pass(self.plan_forward, norm, inputs, with_buffers(outputs, without(tensors, *inputs)))

    def backward_inputs(self, norm: Norm, present: Collection[str]) -> tuple[str, ...]:
        """Name the gradients of a call's results, and then all that forward keeps."""
        return *gradients(self.results(norm, present)), *self.saved(norm, present)

    def gradient_names(self, norm: Norm, inputs: Collection[str], wanted: Wanted) -> dict[str, str]:
        """Map each operand that needs a gradient to the name of the tensor that holds it."""
        shared = self.shared_gradients(norm, inputs, wanted)
        return {name: shared.get(name, f"grad_{name}") for name, _ in wanted}

    def backward_after(self, forward: Pass, wanted: Wanted, kept: Collection[str] = ()) -> Pass:
        """Describe the backward pass for gradients laid out like the results. It reads any names `kept`."""
        norm, known = forward.norm, {**forward.inputs, **forward.outputs}
        spared = {*self.spared(norm, forward.inputs, dict(wanted))}.difference(kept)
        read = (name for name in self.backward_inputs(norm, forward.inputs) if name not in spared)
        return self.backward_pass(norm, {name: known[name.removeprefix("grad_")] for name in read}, wanted)

    def backward_pass(self, norm: Norm, tensors: Metas, wanted: Wanted) -> Pass:
        """Check and describe a backward pass."""
        assert self.plan_backward is not None
        inputs = without(tensors, *gradients(self.operands))
        self.check(norm, inputs)
        shared = self.shared_gradients(norm, inputs, wanted)
        outputs = self.backward_outputs(norm, inputs, tuple(each for each in wanted if each[0] not in shared))
        return Pass(self.plan_backward, norm, inputs, with_buffers(outputs, without(tensors, *inputs)))
