"""Guards on the globals, closures and settings that a traced module's code reads."""

import functools
import operator
import types
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist

Getter = Callable[[], Any]

# The types that are guarded by value.
PLAIN = {types.NoneType, bool, int, float, str, torch.dtype, torch.device, torch.memory_format}
_AUTOCAST_DTYPES = [functools.partial(torch.get_autocast_dtype, each) for each in ("cuda", "cpu")]
# torch's settings that are guarded, by the name of a function that reads each.
SETTINGS: dict[str, Sequence[Getter]] = {
    "get_default_device": [torch.get_default_device],
    "is_inference_mode_enabled": [torch.is_inference_mode_enabled],
    "is_initialized": [torch.cuda.is_initialized, lambda: dist.is_available() and dist.is_initialized()],
    "are_deterministic_algorithms_enabled": [torch.are_deterministic_algorithms_enabled],
    **dict.fromkeys((f"get_autocast{each}_dtype" for each in ("", "_gpu", "_cpu")), _AUTOCAST_DTYPES),
}
CONTAINERS = (list, tuple, set, dict)


def items(value: Any) -> list[Any]:
    """Return what a container holds, a dict's keys included. Any other value holds nothing."""
    return [*chain(*_views(value))] if issubclass(type(value), CONTAINERS) else []


def _views(container: Any) -> list[Any]:
    return [dict.keys(container), dict.values(container)] if isinstance(container, dict) else [container]


class Slots:
    """An object's slots, as a table of variables."""

    def __init__(self, holder: Any) -> None:
        self._holder = holder

    def __contains__(self, name: str) -> bool:
        return isinstance(getattr(type(self._holder), name, None), types.MemberDescriptorType)

    def get(self, name: str) -> Any:
        """Return a slot's value, or None if it is empty."""
        return getattr(self._holder, name, None)

    __getitem__ = get


class GlobalGuards:
    """The globals, closures and settings that some code names, as they were before it was traced."""

    def __init__(self, getters: Sequence[Getter], containers: Sequence[Any]) -> None:
        self._getters, self._views = getters, [view for each in containers for view in _views(each)]
        self._values = self._read()
        self._ids = {id(each) for each in self._values if _has_identity(each)}
        # Whether code may ask if two objects are one. A trace can find that out.
        self.tests_identity = False

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to check, as for torch's own norms."""
        return not (self._getters or self._views or self.tests_identity)

    def _read(self) -> list[Any]:
        values = [*map(operator.call, self._getters)]
        return [*values, *map(len, self._views), *chain(*self._views)] if self._views else values

    def is_unchanged(self) -> bool:
        """Return whether all of them are as they were."""
        try:
            values = self._read()
        except ValueError:
            # A closure's variable was deleted.
            return False
        same = all(map(operator.is_, values, self._values)) or all(map(_is_same, values, self._values))
        return same and len(values) == len(self._values)

    def sees_aliasing(self, given: Iterable[Any]) -> bool:
        """Return whether the code might notice that two of these are one object. In a trace, none are."""
        if not self.tests_identity:
            return False
        ids = [id(each) for each in given if _has_identity(each)]
        return len({*ids}) < len(ids) or not self._ids.isdisjoint(ids)


def _has_identity(value: Any) -> bool:
    """Return whether a trace has a stand-in for a value."""
    return issubclass(type(value), torch.Tensor | torch.nn.Module | list)


def _is_same(value: Any, other: Any) -> bool:
    if value is other or type(value) is not type(other):
        return value is other
    if type(value) is tuple:
        return len(value) == len(other) and all(map(_is_same, value, other))
    return type(value) in PLAIN and value == other
