"""Runs a module's `forward` on fake tensors, and records its calls and all that it reads."""

import contextlib
import copy
import functools
import inspect
import logging
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from wavenorm._patch import source
from wavenorm._patch.facts import Child, Opaque, as_spec, derive, fact
from wavenorm._rewrite.calls import PRODUCTS, RESHAPES, parse

# Questions about a tensor that every call with the same dtypes and ranks answers alike, and those that
# only the same sizes and strides do.
_ABOUT_KIND = {"dtype", "device", "layout", "dim", "ndim", "ndimension", "is_cuda", "is_cpu", "is_nested"}
_ABOUT_KIND |= {"is_floating_point", "is_complex", "element_size", "itemsize"}
_ABOUT_SIZE = {"shape", "size", "stride", "numel", "is_contiguous", "__len__"}
# A trace changes settings of the whole process while it runs.
_LOCK = threading.RLock()


class Untraceable(BaseException):
    """Why a trace cannot stand for `forward`. No `except Exception` in there catches it."""


class Trace(TorchFunctionMode):
    """A graph whose inputs are a call's arguments, and then the attributes in `read`."""

    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph()
        # Facts about attributes by their dotted paths, and the paths that lead to nothing.
        self.read: dict[str, Any] = {}
        self.missing: set[str] = set()
        # The methods and properties that ran, by paths that lead to something else once they are overridden.
        self.code: dict[str, Any] = {}
        # Whether other sizes or strides of the arguments might have given another graph.
        self.sized = False
        # Whether it reduced anything, as far as it got.
        self.reduces = False
        # What the code names, in the branches that it did not take too.
        self.named: set[str] = set()
        self._given: dict[str, Any] = {}
        self._nodes: dict[int, Node] = {}
        # The inputs' tensors, and the class that each has when `forward` is not running.
        self._fakes: list[tuple[torch.Tensor, Any]] = []
        self._constant: set[Node] = set()
        self._last_input = self.graph.placeholder("module")
        self._grad_enabled = torch.is_grad_enabled()

    def run(
        self, forward: Callable[..., Any], module: torch.nn.Module, facts: Sequence[Any], names: Sequence[str]
    ) -> None:
        """Trace a call, whose last arguments go by `names`."""
        from torch._subclasses.fake_tensor import FakeTensorMode

        self.named = source.names(module, forward)
        if (reason := source.refusal(self.named)) is not None:
            raise Untraceable(reason)
        # A trace may stop between a switch of autograd and the switch back.
        with _LOCK, _quiet(), torch.set_grad_enabled(self._grad_enabled), FakeTensorMode():
            given = [self._input("an argument", each, each) for each in facts]
            count = len(given) - len(names)
            keywords = dict(zip(names, given[count:], strict=True))
            try:
                with self:
                    result = forward(_watched(module, "", self), *given[:count], **keywords)
            finally:
                for fake, kind in self._fakes:
                    fake.__class__ = kind
        if any(fact(value) != self.read[path] for path, value in self._given.items() if type(value) is list):
            raise Untraceable("it changes one of its lists")
        leaves = result if type(result) is tuple else (result,)
        if not all(leaf is None or isinstance(leaf, torch.Tensor) for leaf in leaves):
            raise Untraceable(f"it returns a {type(result).__name__} of more than tensors")
        self.graph.output(pytree.tree_map_only(torch.Tensor, self._node, result))

    def attribute(self, path: str, value: Any) -> Any:
        """Record that an attribute is read, and return what stands for it."""
        if path not in self._given:
            described = self.read[path] = fact(value)
            stand_in = self._input(
                f"self.{path}", described, copy.copy(value) if type(value) is list else value
            )
            self._constant.add(self._last_input)
            if isinstance(described, Child):
                stand_in = _watched(value, f"{path}.", self)
            self._given[path] = stand_in
        return self._given[path]

    def __torch_function__(
        self, function: Any, _types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, function.__name__
        name = function.__self__.__name__ if name == "__get__" else name
        tensors = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if not tensors or name in _ABOUT_KIND | _ABOUT_SIZE:
            self.sized |= name in _ABOUT_SIZE and not self._is_constant(tensors)
            result = function(*args, **kwargs)
            if isinstance(result, torch.Tensor):
                raise Untraceable(f"it calls {name}, which is no part of a norm")
            return result

        given, named = pytree.tree_map_only(torch.Tensor, self._node, (tuple(args), kwargs))
        if methods := [
            each for each in (name, f"__{name}__") if getattr(torch.Tensor, each, None) is function
        ]:
            node = self.graph.create_node("call_method", methods[0], given, named)
        else:
            node = self.graph.create_node("call_function", function, given, named)
        known = parse(node).name
        if known in ("", *PRODUCTS):
            raise Untraceable(f"it calls {name}, which is no part of a norm")
        if torch.is_grad_enabled() != self._grad_enabled:
            raise Untraceable("it hides some of its steps from autograd")
        self.reduces |= known in ("mean", "sum", "var", "var_mean", "normalize") or known.endswith("_norm")
        if self._is_constant(tensors):
            self._constant.add(node)
        else:
            self.sized |= known in RESHAPES and known != "unsqueeze"

        result = node.meta["example_value"] = function(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            self._nodes[id(result)] = node
        for index, item in enumerate(result) if isinstance(result, tuple) else ():
            part = self._nodes[id(item)] = self.graph.call_method("__getitem__", (node, index))
            part.meta["example_value"] = item
        return result

    def _input(self, what: str, described: Any, value: Any) -> Any:
        with self.graph.inserting_after(self._last_input):
            node = self._last_input = self.graph.placeholder(f"input_{len(self.graph.nodes)}")
        if isinstance(described, Opaque):
            raise Untraceable(f"{what} is a {described.kind.__name__}, which could change unseen")
        if (spec := as_spec(described)) is None:
            return value
        fake = node.meta["example_value"] = spec.empty()
        self._nodes[id(fake)] = node
        self._fakes.append((fake, type(fake)))
        # This is what `isinstance` asks of a subclass.
        vars(fake)["_is_param"] = described[0] is torch.nn.Parameter
        fake.__class__ = _without_extras(type(fake))
        return fake

    def _node(self, tensor: torch.Tensor) -> Node:
        if id(tensor) not in self._nodes:
            raise Untraceable("it uses a tensor that is neither an argument nor its own")
        return self._nodes[id(tensor)]

    def _is_constant(self, tensors: Sequence[torch.Tensor]) -> bool:
        return self._constant.issuperset(map(self._node, tensors))


@functools.cache
def _without_extras(kind: Any) -> Any:
    """Return a class of tensor that only torch may ask for what it lacks. The real tensor may have it."""

    def absent(_self: Any, name: str) -> Any:
        if source.is_foreign(sys._getframe(1).f_globals.get("__name__")):
            raise Untraceable(f"it looks for {name} on a tensor, which could change unseen")
        raise AttributeError(name)

    return type(kind)(kind.__name__, (kind,), {"__getattr__": absent})


def _watched(module: torch.nn.Module, prefix: str, trace: Trace) -> Any:
    """Return an instance of the module's class that takes its attributes from the trace."""
    kind: Any = type(module)
    stand_in = object.__new__(_watching(kind))
    object.__setattr__(stand_in, "_watch", (module, prefix, trace))
    return stand_in


@functools.cache
def _watching(kind: Any) -> Any:
    def get(self: Any, name: str) -> Any:
        module, prefix, trace = object.__getattribute__(self, "_watch")
        declared = inspect.getattr_static(kind, name, None)
        if name == "__class__":
            return kind
        if name != "__dict__" and name not in vars(module) and hasattr(type(declared), "__get__"):
            bound = declared.__get__(self, kind)
            if isinstance(declared, types.FunctionType | classmethod):
                trace.code[f"{prefix}{name}.__func__"] = bound.__func__
            elif isinstance(declared, staticmethod):
                trace.code[prefix + name] = bound
            else:
                trace.code[f"{prefix}__class__.{name}"] = getattr(kind, name)
            return bound
        if not hasattr(module, name):
            trace.missing.add(prefix + name)
            raise AttributeError(name)
        with torch._C.DisableTorchFunction():
            return trace.attribute(prefix + name, getattr(module, name))

    def absent(_self: Any, name: str) -> Any:
        raise AttributeError(name)

    def change(_self: Any, name: str, *_value: Any) -> None:
        raise Untraceable(f"it changes self.{name}")

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        module, prefix, _ = object.__getattribute__(self, "_watch")
        if fact(module).hooked:
            raise Untraceable(f"self.{prefix[:-1]} has hooks")
        return self.forward(*args, **kwargs)

    methods = {"__getattribute__": get, "__getattr__": absent, "__call__": call}
    return derive(kind, {**methods, "__setattr__": change, "__delattr__": change})


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """A trace may be of a call that nobody made, so its warnings and failures are not the user's."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.disabled = disabled
