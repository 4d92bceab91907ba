"""What a proof may know about an argument or an attribute. A change to any of it needs another proof."""

import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as modules

from wavenorm._layout import Spec
from wavenorm._runtime.dispatch import is_distributed

TENSORS = {torch.Tensor, torch.nn.Parameter}
_PLAIN = {types.NoneType, bool, int, float, str, torch.dtype, torch.device, torch.memory_format}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Opaque(NamedTuple):
    """A value that might change without a proof noticing."""

    kind: type


class Child(NamedTuple):
    """A module inside a norm, and whether calling it does more than its class's `forward`."""

    kind: type
    hooked: bool


def fact(value: Any) -> Any:
    """Describe a value. A tensor becomes the fields of a `Spec` after its class, in a bare tuple."""
    kind = type(value)
    if kind in TENSORS:
        return kind, value.shape, value.stride(), value.dtype, value.device
    if kind in _PLAIN or kind is types.BuiltinFunctionType:
        return value
    if kind in (tuple, list, torch.Size) and all(type(item) in _PLAIN for item in value):
        return tuple(value)
    if kind is types.FunctionType and value.__closure__ is None:
        return value
    if is_distributed(value):
        kind = torch.nn.Parameter if isinstance(value, torch.nn.Parameter) else torch.Tensor
        return kind, value.shape, value.stride(), value.dtype, value.device
    if issubclass(kind, torch.nn.Module):
        hooks = (getattr(value, name) or getattr(modules, f"_global{name}") for name in _HOOKS)
        return Child(kind, any(hooks) or "forward" in vars(value))
    return Opaque(kind)


def as_spec(described: Any) -> Spec | None:
    """Return the tensor that a fact describes, if it does."""
    is_tensor = type(described) is tuple and not TENSORS.isdisjoint(described[:1])
    return Spec(*described[1:]) if is_tensor else None


class _Unannounced(torch.nn.Module):
    def __init_subclass__(cls) -> None:
        """Keep the other base's hook from running. It may want arguments, or fill a registry."""


def derive(kind: type, attributes: dict[str, Any]) -> Any:
    """Return a subclass of the same name."""
    bases = (kind,) if _Unannounced in kind.__mro__ else (_Unannounced, kind)
    return type(kind)(kind.__name__, bases, attributes)


def reader(paths: Sequence[str]) -> Callable[[torch.nn.Module], tuple[Any, ...]]:
    """Return a function that gets a module's attributes by their dotted paths."""
    if not paths:
        return lambda _: ()
    read = operator.attrgetter(*paths)
    return read if len(paths) > 1 else lambda module: (read(module),)
