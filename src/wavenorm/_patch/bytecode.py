"""What a module's code names, which is read from its bytecode before any of it runs.

A trace sees tensors and the module's attributes. This finds what it would miss or disturb.
"""

import argparse
import builtins
import collections
import contextlib
import dis
import functools
import importlib
import inspect
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from wavenorm._modules.classes import ORIGINAL
from wavenorm._patch.allowlist import is_allowed, is_user_code, receiver
from wavenorm._patch.global_guards import CONTAINERS, PLAIN, SETTINGS, Getter, GlobalGuards, Slots, items
from wavenorm._patch.guards import Opaque, guard_of

# These stand among the names, and no Python name has a space.
_EXACT_CLASS, _UNREAD, _IDENTITY = "an exact class", "unread code", "an identity test"
_UNGUARDED, _GLOBAL_WRITE, _INTROSPECTION = "unguarded state", "a global write", "an introspection"
_HANDLER = "a handler"
CHANGES_GLOBALS = "it changes a variable outside the module"
_REFUSALS = {
    "random": "it may draw random numbers",
    "backends": "it uses the settings in torch.backends, which could change unnoticed",
    _GLOBAL_WRITE: CHANGES_GLOBALS,
    "mark_dirty": "it may call an autograd.Function, which has a backward pass of its own",
    _INTROSPECTION: "it may call id, globals, eval, exec or import_module, which a trace cannot follow",
    _EXACT_CLASS: "it may ask for an exact class, which a trace and a patched module do not have",
    _UNGUARDED: "it may use a setting or an object outside the module, which could change unnoticed",
    _UNREAD: "it names an object that cannot be read, or too much code to read",
}
# Names that mean code may ask if two objects are one. Tensors hash by identity too, which the tracer sees.
IDENTITY_TESTS = {_IDENTITY, "is_", "is_not"}
# Names that mean code may treat a DTensor unlike the plain tensor that is traced.
DTENSOR_API = {"DTensor", "from_local", "to_local", "full_tensor", "redistribute", "_local_tensor"}
_FORMATTING = ("FORMAT", "CONVERT")
# One name can lead into all of a large library.
_MOST_OBJECTS = 2000
_REDUCTION = re.compile(r"mean|sum|var|var_mean|normalize|\w+_norm")
_INTROSPECTING = (id, globals, eval, exec, __import__, importlib.import_module)
# Code that has none of these raises at an attribute that is absent.
_PROBING = {"getattr", "hasattr", "vars", "dir", "AttributeError", "Exception"}
# The methods that run without being named.
_IMPLICIT = {f"__{each}__" for each in ("call", "get", "getattr", "getattribute", "getitem", "enter", "exit")}
_IMPLICIT |= {f"__{each}__" for each in ("bool", "float", "int", "index", "len", "iter", "next", "contains")}
# The attribute in which each kind of wrapper keeps its function.
_WRAPPED: dict[Any, str] = dict.fromkeys((types.MethodType, staticmethod, classmethod), "__func__")
_WRAPPED |= {property: "fget", functools.partial: "func", functools.cached_property: "func"}


class Scan:
    """What `forward` names, with the methods, children, objects and functions that it leads to.

    Any function may be handed any object, so each name in any of them is looked up on each object.
    """

    def __init__(self, module: torch.nn.Module, forward: Any) -> None:
        self.names: set[str] = set()
        self._forward = forward
        # What reads each variable that is no attribute of the module or a child, by its place.
        self._variables: dict[tuple[int, str], Getter] = {}
        # The lists, sets and dicts in those variables, by their ids.
        self._containers: dict[int, Any] = {}
        # The names and the strings in the code. A string may be a name for `getattr`.
        self._used: set[str] = set()
        # Each object comes with whether the trace sees it, as it does the module and its attributes.
        self._waiting = collections.deque([(module, True), (forward, True)])
        # The objects so far, each with the names that were looked up on it.
        self._found: dict[tuple[int, bool], tuple[Any, set[str]]] = {}
        try:
            self._walk()
        except Exception:
            # A proxy runs code of its own even for `isinstance`, and raises if its target is gone.
            self.names.add(_UNREAD)

    @property
    def refusal(self) -> str | None:
        """Why the code must not be traced, or None."""
        return next((reason for name, reason in _REFUSALS.items() if name in self.names), None)

    @property
    def reduces(self) -> bool:
        """Whether the code names a reduction that a norm may be made of."""
        return any(map(_REDUCTION.fullmatch, self.names))

    @property
    def catches(self) -> bool:
        """Whether the code may catch an error, which some sizes could raise and others not."""
        return not self.names.isdisjoint((_HANDLER, "suppress"))

    def snapshot(self) -> GlobalGuards:
        """Return guards on the variables and the settings that the code names, as they are now."""
        settings = {getter for name in self.names for getter in SETTINGS.get(name, ())}
        return GlobalGuards([*self._variables.values(), *settings], [*self._containers.values()])

    def _walk(self) -> None:
        while self._waiting:
            while self._waiting:
                value, traced = self._waiting.popleft()
                if type(value) not in PLAIN and (id(value), traced) not in self._found:
                    if len(self._found) == _MOST_OBJECTS:
                        self.names.add(_UNREAD)
                        return
                    self._found[id(value), traced] = value, set()
                    self._visit(value, traced)
            for (_, traced), (holder, asked) in self._found.items():
                names = (self._used | _implicit(holder)) - asked
                asked |= names
                self._look_up(holder, traced, names)
        for (_, traced), (value, _) in self._found.items():
            if not (traced if isinstance(value, torch.nn.Module) else is_allowed(value, self._used)):
                self.names.add(_UNGUARDED)
            if not traced:
                self._guard_absences(value)

    def _visit(self, value: Any, traced: bool) -> None:
        self.names.update(_own_names(value))
        if any(value is each for each in _INTROSPECTING):
            self.names.add(_INTROSPECTION)
        kind = value if isinstance(value, type) else type(value)
        is_function = kind is value and issubclass(kind, torch.autograd.Function)
        if is_function or isinstance(value, torch.nn.Module):
            methods = ("forward", "setup_context") if is_function else ("forward",)
            # The module's own class may be a patched one by now.
            if len(self._found) > 1:
                self._waiting += [(inspect.getattr_static(kind, name, None), traced) for name in methods]
        elif isinstance(value, types.FunctionType) and is_user_code(value.__module__):
            self._read(value)
        else:
            self._waiting.append((_wrapped(value), traced))
            # A partial or a bound method brings arguments with it.
            is_partial = isinstance(value, functools.partial)
            self._hold([value.args, value.keywords] if is_partial else [receiver(value)])
            self._waiting += [(each, False) for each in items(value)]

    def _read(self, function: types.FunctionType) -> None:
        code = function.__code__
        self.names |= _names_in(code)
        self._used |= _names_in(code) | _strings(code, "LOAD_CONST")
        loaded = _strings(code, "LOAD_GLOBAL")
        scopes: Any = (function.__globals__, loaded), (sys.modules, _strings(code, "IMPORT_NAME"))
        places = [(scope, name, scope[name]) for scope, names in scopes for name in names if name in scope]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                places.append((cell, name, cell.cell_contents))
        for holder, name, value in places:
            if name != "__class__":
                self._guard(holder, name, value)
            self._waiting.append((value, False))
        self._hold(vars(builtins).get(name) for name in loaded if name not in function.__globals__)
        self._hold((function.__defaults__, function.__kwdefaults__))
        # A notebook that reloads a file replaces these in place.
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, name) is not None:
                self._variables[id(function), name] = functools.partial(getattr, function, name)

    def _hold(self, values: Iterable[Any]) -> None:
        """Take objects whose places do not change, though their contents may."""
        for value in values:
            self._guard_items(value)
            self._waiting.append((value, False))

    def _look_up(self, holder: Any, traced: bool, names: set[str]) -> None:
        if isinstance(holder, types.ModuleType) and not is_user_code(holder.__name__):
            found = map(vars(holder).get, names)
            self._waiting += [(each, False) for each in found if not isinstance(each, CONTAINERS)]
            return
        inside = traced and isinstance(holder, torch.nn.Module)
        for table in _tables(holder):
            for name, value in [(name, table[name]) for name in names if name in table]:
                # The trace itself stops at an opaque attribute, and only if it is read.
                is_code = isinstance(table, types.MappingProxyType) and hasattr(type(value), "__get__")
                if inside and not is_code and isinstance(guard_of(value), Opaque):
                    continue
                # `super()` leads back to `forward` itself, which every trace is keyed by.
                if not inside and value is not self._forward:
                    self._guard(table, name, value)
                self._waiting.append((value, inside or value is self._forward))

    def _guard(self, holder: Any, name: str, value: Any) -> None:
        """Guard a closure's cell or a name in a table of variables, unless it is an import from a library."""
        named = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
        imported = named and value.__name__ == name and not is_user_code(value.__module__)
        if not (imported or isinstance(value, types.ModuleType)):
            self._variables[id(holder), name] = _getter(holder, name)
            self._guard_items(value)

    def _guard_items(self, value: Any) -> None:
        """Guard each container in a value."""
        waiting = [value]
        for each in waiting:
            if isinstance(each, list | set | dict) and id(each) not in self._containers:
                self._containers[id(each)] = each
            elif not isinstance(each, tuple):
                continue
            waiting += items(each)

    def _guard_absences(self, holder: Any) -> None:
        """Guard the names that would change what the code finds, if they were added to an object."""
        names = set() if _PROBING.isdisjoint(self._used) else self._used
        for table in reversed(_tables(holder)):
            present = {name for name in self._used if name in table}
            if (absent := names - present) and not isinstance(table, Slots):
                still_absent = functools.partial(table.keys().isdisjoint, frozenset(absent))
                self._variables[id(table), f"no {sorted(absent)}"] = still_absent
            names = names | present


def _getter(holder: Any, name: str) -> Getter:
    if isinstance(holder, types.CellType):
        return functools.partial(getattr, holder, "cell_contents")
    return functools.partial(holder.get, name)


def _implicit(holder: Any) -> set[str]:
    """Return the methods of an object that may run without being named."""
    if issubclass(holder if isinstance(holder, type) else type(holder), torch.nn.Module | types.ModuleType):
        return set()
    return _IMPLICIT | {"__init__", "__new__", "__post_init__"} if isinstance(holder, type) else _IMPLICIT


def _own_names(value: Any) -> list[str]:
    """Return what a library's module, class or function is called, whatever name it was imported under."""
    if isinstance(value, types.ModuleType):
        return value.__name__.split(".")
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return [getattr(value, "__name__", ""), *type(value.__self__).__module__.split(".")]
    named = isinstance(value, types.FunctionType | type)
    return [value.__name__] if named else type(value).__module__.split(".")


def _wrapped(value: Any) -> Any:
    """Return the function behind a descriptor, a bound method, a partial or a library's decorator."""
    for kind, name in _WRAPPED.items():
        if isinstance(value, kind):
            return getattr(value, name)
    return inspect.getattr_static(value, "__wrapped__", None) if callable(value) else None


def _tables(holder: Any) -> list[Any]:
    """Return where an object's attributes are, its own first, unless it is a library's."""
    if isinstance(holder, types.ModuleType | types.FunctionType):
        home = holder.__name__ if isinstance(holder, types.ModuleType) else holder.__module__
        return [vars(holder)] if is_user_code(home) else []
    bases = (holder if isinstance(holder, type) else type(holder)).__mro__
    tables = [_class_table(each) for each in bases if is_user_code(each.__module__)]
    tables = [table for table in tables if ORIGINAL not in table]
    if isinstance(holder, type):
        return tables
    if isinstance(holder, torch.nn.Module):
        children = vars(holder).get("_modules")
        return [vars(holder), *([children] if isinstance(children, dict) else []), *tables]
    if any("__slots__" in table for table in tables):
        tables.insert(0, Slots(holder))
    has_own = tables or isinstance(holder, types.SimpleNamespace | argparse.Namespace)
    return [vars(holder), *tables] if has_own and type(holder).__dictoffset__ else tables


@functools.lru_cache(None, typed=True)
def _class_table(kind: type) -> Any:
    """Return a class's attributes, as the same object each time."""
    return vars(kind)


@functools.cache
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(code.co_names).union(*inner, _unnamed_effects(list(dis.get_instructions(code))))


@functools.cache
def _strings(code: types.CodeType, opname: str) -> frozenset[str]:
    """Return the strings that one kind of instruction takes, in inner functions too."""
    own = (step.argval for step in dis.get_instructions(code) if step.opname == opname)
    inner = (_strings(each, opname) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(each for each in own if type(each) is str).union(*inner)


def _unnamed_effects(steps: list[dis.Instruction]) -> Iterator[str]:
    """Yield a name for each instruction that matters, but that no name stands for."""
    for index, step in enumerate(steps):
        if step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            yield _GLOBAL_WRITE
        elif step.opname == "PUSH_EXC_INFO" and steps[index + 1].opname != "WITH_EXCEPT_START":
            yield _HANDLER
        # After a jump, the constant is only the last branch of a conditional operand.
        elif step.opname == "IS_OP" and (step.is_jump_target or steps[index - 1].opname != "LOAD_CONST"):
            yield _IDENTITY
        elif (step.opname, step.argval) in (("LOAD_GLOBAL", "type"), ("LOAD_ATTR", "__class__")):
            rest = map(steps.__getitem__, range(index + 1, len(steps)))
            if step.argval == "type":
                next((each for each in rest if each.opname == "CALL"), None)
            use = next(rest, step)
            # A name or a message is all that most code wants of a class.
            if use.argval not in ("__name__", "__qualname__") and not use.opname.startswith(_FORMATTING):
                yield _EXACT_CLASS
