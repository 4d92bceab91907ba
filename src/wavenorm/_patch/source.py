"""What a module's code names, which is read from its bytecode before any of it runs.

A trace sees tensors and the module's attributes. This finds what it would miss or disturb.
"""

import contextlib
import dis
import functools
import inspect
import itertools
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

# These stand among the names, and no Python name has a space.
_EXACT_CLASS, _UNREAD = "an exact class", "unread code"
_REFUSALS = {
    "random": "it may draw random numbers",
    "backends": "it uses the settings in torch.backends, which could change unseen",
    _EXACT_CLASS: "it may ask for an exact class, which a trace and a patched module do not have",
    _UNREAD: "it names an object that cannot be read, or too much code to read",
}
_DISTRIBUTED = {"DTensor", "from_local", "to_local", "full_tensor", "redistribute", "_local_tensor"}
# One name can lead into all of a large library.
_MOST_OBJECTS = 2000
_REDUCTION = re.compile(r"mean|sum|var|var_mean|normalize|\w+_norm")
# Their functions are known by name, and not read.
_LIBRARIES = {"torch", "numpy", "wavenorm", *sys.stdlib_module_names}


def names(module: torch.nn.Module, forward: Any) -> set[str]:
    """Return the names in `forward`, and in the methods, children, objects and functions that it names."""
    found: set[str] = set()
    objects = _walk(module, forward)
    try:
        for each in itertools.islice(objects, _MOST_OBJECTS):
            found.update(each)
        whole = next(objects, None) is None
    except Exception:
        # A proxy runs code of its own even for `isinstance`, and raises if its target is gone.
        whole = False
    return found if whole else found | {_UNREAD}


def refusal(found: set[str]) -> str | None:
    """Return why code with these names must not be traced, or None."""
    return next((reason for name, reason in _REFUSALS.items() if name in found), None)


def reduces(found: Iterable[str]) -> bool:
    """Return whether any of these names is a reduction that a norm may be made of."""
    return any(map(_REDUCTION.fullmatch, found))


def handles_dtensors(found: set[str]) -> bool:
    """Return whether code with these names may treat a DTensor unlike the plain tensor that is traced."""
    return not _DISTRIBUTED.isdisjoint(found)


def is_foreign(module_name: object) -> bool:
    """Return whether a Python module is a user's or a model library's."""
    return str(module_name).partition(".")[0] not in _LIBRARIES


def _walk(module: torch.nn.Module, forward: Any) -> Iterator[Iterable[str]]:
    """Yield the names of each object that `forward` leads to, the nearest first."""
    seen: set[tuple[int, int]] = set()
    waiting: list[tuple[Any, Any]] = [(module, forward)]
    for owner, value in waiting:
        if (id(owner), id(value)) in seen:
            continue
        seen.add((id(owner), id(value)))
        found = _own_names(value)
        if isinstance(value, torch.nn.Module):
            waiting.append((value, inspect.getattr_static(type(value), "forward", None)))
        elif isinstance(value, types.FunctionType) and is_foreign(value.__module__):
            found += _names_in(value.__code__)
            waiting += _reached(value, owner)
        else:
            waiting += [(owner, each) for each in _wrapped(value)]
            waiting += [(value, table["__call__"]) for table in _tables(value) if "__call__" in table]
        yield found


def _own_names(value: Any) -> list[str]:
    """Return what a library's module, class or function is called, whatever name it was imported under."""
    if isinstance(value, types.ModuleType):
        return value.__name__.split(".")
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return [getattr(value, "__name__", ""), *type(value.__self__).__module__.split(".")]
    named = isinstance(value, types.FunctionType | type)
    return [value.__name__] if named else type(value).__module__.split(".")


def _wrapped(value: Any) -> list[Any]:
    """Return the functions behind a descriptor, a bound method, a partial or a library's decorator."""
    if isinstance(value, types.MethodType | staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.partial):
        return [value.func]
    return [inspect.getattr_static(value, "__wrapped__", None)] if callable(value) else []


def _reached(function: types.FunctionType, owner: Any) -> Iterator[tuple[Any, Any]]:
    """Yield all that a function's names may stand for, each after the object that it belongs to."""
    used = _names_in(function.__code__)
    outer = [function.__globals__[name] for name in used if name in function.__globals__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            outer.append(cell.cell_contents)
    yield from ((owner, each) for each in outer)
    holders = {id(each): each for each in (owner, *outer)}
    waiting = list(holders.values())
    while waiting:
        holder = waiting.pop()
        for value in (table[name] for table in _tables(holder) for name in used if name in table):
            yield holder, value
            if id(value) not in holders:
                waiting.append(holders.setdefault(id(value), value))


def _tables(holder: Any) -> list[Mapping[str, Any]]:
    """Return where an object's attributes are, unless it is a library's. Bases count, for `super`."""
    if isinstance(holder, types.ModuleType):
        return [vars(holder)] if is_foreign(holder.__name__) else []
    bases = (holder if isinstance(holder, type) else type(holder)).__mro__
    tables: list[Mapping[str, Any]] = [
        vars(each) for each in bases if is_foreign(each.__module__) and "_wavenorm_proofs" not in vars(each)
    ]
    if isinstance(holder, torch.nn.Module):
        children = vars(holder).get("_modules")
        return [*tables, vars(holder), *([children] if isinstance(children, dict) else [])]
    return [*tables, vars(holder)] if tables and type(holder).__dictoffset__ else tables


@functools.cache
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(code.co_names).union(*inner, [_EXACT_CLASS] if _asks_for_class(code) else [])


def _asks_for_class(code: types.CodeType) -> bool:
    """Return whether code uses `type(...)` or `.__class__` for more than a name or a message."""
    steps = list(dis.get_instructions(code))
    for index, step in enumerate(steps):
        rest = iter(steps[index + 1 :])
        if (step.opname, step.argval) == ("LOAD_GLOBAL", "type"):
            next((each for each in rest if each.opname == "CALL"), None)
        elif (step.opname, step.argval) != ("LOAD_ATTR", "__class__"):
            continue
        use = next(rest, step)
        if use.argval not in ("__name__", "__qualname__") and not use.opname.startswith(
            ("FORMAT", "CONVERT")
        ):
            return True
    return False
