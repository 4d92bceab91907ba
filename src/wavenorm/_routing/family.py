"""What a family of norms supplies, so that routing, autograd and the ops are written once."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias, TypeVar

import torch

from wavenorm._layout import Spec
from wavenorm._schedule import Schedule
from wavenorm._target import Target

# Instances of the four NamedTuples that each family defines.
Inputs: TypeAlias = Any
Options: TypeAlias = Any
Norm: TypeAlias = Any
Request: TypeAlias = Any
# Tensors by name, or their specs. One that is absent may be None.
Named = Mapping[str, Any]
Specs = Mapping[str, Spec]

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Family:
    """Functions that share an op and kernels. Every family calls its first input "input"."""

    trains: ClassVar[bool] = False

    # The name of its op in `torch.ops.wavenorm`.
    name: str
    # A call's tensors, and its other arguments as the user gave them.
    inputs: Any
    options: Any
    # What a call computes. Here and in `inputs`, the op leaves out the fields that have defaults.
    norm: Any
    # The op's results, of which those that the caller gets come first.
    outputs: tuple[str, ...]

    # Check a call, on tensors or specs, given whether autocast would make it float32.
    resolve: Callable[[Options, Inputs, bool], Norm]
    # Check tensors against a norm that was resolved earlier.
    check_against: Callable[[Norm, Specs], None]
    # The ATen op whose autocast rule applies, from the first option.
    autocast_op: Callable[[Any], str]
    # The caller's result, from the inputs and outputs.
    result: Callable[[Named], Any]
    forward_outputs: Callable[[Norm, Specs, bool], dict[str, Spec]]
    plan_forward: Callable[[Norm, Specs, bool, Target], Schedule]
    # The caller's results in plain PyTorch.
    reference: Callable[[Inputs, Norm], dict[str, torch.Tensor]]

    # Whether its results have gradients. If it has no backward pass, the reference gives them.
    differentiable: bool = False
    # The inputs that a call may update. Kernels do that themselves; after the op or the reference,
    # `track` does it from their results.
    updated: tuple[str, ...] = ()
    track: Callable[[Inputs, Norm, dict[str, torch.Tensor]], None] | None = None
    # Take a strided nested tensor, by making calls of the given function.
    by_component: Callable[[Callable[..., Any], Inputs, Options], Any] | None = None
    # Take DTensors, by calling the given function on their local tensors.
    by_shard: Callable[[Callable[..., Any], Inputs, Norm], Any] | None = None


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TrainableFamily(Family):
    """A family that has gradients."""

    trains: ClassVar[bool] = True
    differentiable: bool = True

    # What backward is asked for: a flag for each input, and then what `keep` says.
    request: Any
    # What backward reads: the gradients of the caller's results, and then what `keep` returns.
    backward_inputs: tuple[str, ...]
    # From the inputs, outputs and flags: (what to keep, the rest of the request, results with no gradient).
    keep: Callable[[Named, Norm, Sequence[bool]], tuple[tuple[Any, ...], tuple[Any, ...], list[Any]]]
    backward_outputs: Callable[[Norm, Specs, Request], dict[str, Spec]]
    plan_backward: Callable[[Norm, Specs, Request, Target], Schedule]
    # In plain PyTorch: the op's other results, and the gradients by input name.
    statistics: Callable[[Inputs, Norm], dict[str, torch.Tensor]]
    gradients: Callable[[Named, Norm, Request], dict[str, torch.Tensor]]
    # Results that the caller hands over buffers for, which then take their place in the graph.
    overwritten: tuple[str, ...] = ()


def fill_buffers(inputs: Inputs, _norm: Norm, results: dict[str, torch.Tensor]) -> None:
    """A `track` that moves each result into the caller's buffer of that name, if there is one."""
    for name, buffer in present(inputs._fields, inputs).items():
        if name in results:
            results[name] = buffer.copy_(results[name])


def present(names: Sequence[str], values: Sequence[_T | None]) -> dict[str, _T]:
    """Return the values that are not None, by name."""
    return {name: value for name, value in zip(names, values, strict=False) if value is not None}


def op_fields(kind: Any) -> int:
    """Return how many leading fields of a family's `inputs` or `norm` its op takes."""
    return len(kind._fields) - len(kind._field_defaults)
