"""Runs a module's `forward` on fake tensors, and records its calls and all that it reads."""

import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode

from wavenorm._modules.classes import derive
from wavenorm._patch import bytecode
from wavenorm._patch.allowlist import is_user_code
from wavenorm._patch.global_guards import GlobalGuards
from wavenorm._patch.guards import Child, Guards, Opaque, as_meta, as_value, guard_of
from wavenorm._rewrite.graph.calls import GEMMS, REDUCTIONS, RESHAPES, is_reshape, parse, value
from wavenorm._runtime import torch_private
from wavenorm._runtime.torch_private import FakeTensorMode, pytree, quiet_tracing, storage_id

# Questions about a tensor that every call with the same dtypes and ranks answers alike, and those that
# only the same sizes and strides do.
_ABOUT_KIND = {"dtype", "device", "layout", "dim", "ndim", "ndimension", "is_cuda", "is_cpu", "is_nested"}
_ABOUT_KIND |= {"is_floating_point", "is_complex", "element_size", "itemsize"}
_ABOUT_SIZE = {"shape", "size", "stride", "numel", "is_contiguous", "__len__"}
# A trace changes settings of the whole process while it runs.
_LOCK = threading.RLock()


class Untraceable(BaseException):
    """Why a trace cannot stand for `forward`. No `except Exception` in there catches it."""


class Tracer(TorchFunctionMode):
    """Records a graph whose inputs are a call's arguments, and then the attributes that it guards."""

    def __init__(self, module: torch.nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__()
        self._module, self._forward = module, forward
        self.graph, self.guards = Graph(), Guards()
        # What the code names, in the branches that it does not take too.
        self.scan = bytecode.Scan(module, forward)
        self.globals = GlobalGuards((), ())
        # Whether other sizes or strides of the arguments might have given another graph.
        self.specialized = self.scan.catches
        # Whether it reduced anything, as far as it got.
        self.reduces = False
        self._given: dict[str, Any] = {}
        # The lists that it was given, each after a copy.
        self._lists: list[tuple[list[Any], list[Any]]] = []
        # The storages of its arguments.
        self._borrowed: set[int] = set()
        self._nodes: dict[int, Node] = {}
        # The inputs' tensors, and the class that each has when `forward` is not running.
        self._fakes: list[tuple[torch.Tensor, Any]] = []
        self._constant: set[Node] = set()
        self._last_input = self.graph.placeholder("module")
        self._grad_enabled = torch.is_grad_enabled()
        self._interceptors: tuple[Any, ...] = ()

    def run(self, arguments: Sequence[Any], names: Sequence[str]) -> None:
        """Trace a call, given the guards of its arguments. The last of those go by `names`."""
        if (reason := self.scan.refusal) is not None:
            raise Untraceable(reason)
        self.globals = self.scan.snapshot()
        self.globals.tests_identity = bool(self.scan.names & bytecode.IDENTITY_TESTS)
        # A trace may stop between a switch of autograd and the switch back.
        autograd = torch.set_grad_enabled(self._grad_enabled)
        with _LOCK, quiet_tracing(), autograd, torch_private.set_forward_ad_enabled(True), FakeTensorMode():
            given = [self._input("an argument", each) for each in arguments]
            if any(type(each) is Child for each in given):
                raise Untraceable("an argument is a module, which could change unnoticed")
            self._borrowed = {storage_id(fake) for fake, _ in self._fakes}
            self._interceptors = _interceptors()
            count = len(given) - len(names)
            keywords = dict(zip(names, given[count:], strict=True))
            try:
                # A call under `torch.device` comes here with function modes switched off.
                with torch_private.EnableTorchFunction(), self:
                    result = self._forward(_stand_in(self._module, "", self), *given[:count], **keywords)
                if torch.is_grad_enabled() != self._grad_enabled:
                    raise Untraceable("it switches autograd for its caller")
            finally:
                for fake, kind in self._fakes:
                    fake.__class__ = kind
                # Whether a cast or `contiguous` returns its input depends on the strides.
                self.specialized |= self.globals.tests_identity
        if any(node.op.startswith("call") and not node.meta for node in self.graph.nodes):
            raise Untraceable("it catches an error of one of its steps")
        if any(guard_of(before) != guard_of(after) for before, after in self._lists):
            raise Untraceable("it changes one of its lists")
        leaves = result if type(result) is tuple else (result,)
        if not all(leaf is None or isinstance(leaf, torch.Tensor) for leaf in leaves):
            raise Untraceable(f"it returns a {type(result).__name__} rather than only tensors")
        self.graph.output(pytree.tree_map_only(torch.Tensor, self._node, result))

    def attribute(self, path: str, found: Any) -> Any:
        """Record that an attribute is read, and return what stands for it."""
        if path not in self._given:
            guard = self.guards.attributes[path] = guard_of(found)
            stand_in = self._input(f"self.{path}", guard)
            self._constant.add(self._last_input)
            self._given[path] = _stand_in(found, f"{path}.", self) if type(guard) is Child else stand_in
        return self._given[path]

    def __torch_function__(
        self, function: Any, _types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, function.__name__
        name = function.__self__.__name__ if name == "__get__" else name
        tensors = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if not tensors or name in _ABOUT_KIND | _ABOUT_SIZE:
            self.specialized |= not self._is_constant(tensors) and name in _ABOUT_SIZE
            result = function(*args, **kwargs)
            if isinstance(result, torch.Tensor):
                raise Untraceable(f"it calls {name}, which is no part of a norm")
            return result

        given, named = pytree.tree_map_only(torch.Tensor, self._node, (tuple(args), kwargs))
        methods = [each for each in (name, f"__{name}__") if getattr(torch.Tensor, each, None) is function]
        op, target = ("call_method", methods[0]) if methods else ("call_function", function)
        call = parse(node := self.graph.create_node(op, target, given, named))
        if (known := call.name) in ("", *GEMMS):
            raise Untraceable(f"it calls {name}, which is no part of a norm")
        # Only an autograd.Function switches forward mode off, and it does so even under `enable_grad`.
        if self._grad_enabled and not torch_private.is_forward_ad_enabled():
            raise Untraceable("it calls an autograd.Function, which has a backward pass of its own")
        if torch.is_grad_enabled() != self._grad_enabled:
            raise Untraceable("it hides some of its steps from autograd")
        if _interceptors() != self._interceptors:
            raise Untraceable("it runs some of its steps under a dispatch mode or saved-tensor hooks")
        if call.in_place and storage_id(value(call.input)) in self._borrowed:
            raise Untraceable("it changes an argument in place")
        self.reduces |= known in (*REDUCTIONS, "normalize") or known.endswith("_norm")

        result = node.meta["example_value"] = function(*args, **kwargs)
        if self._is_constant(tensors):
            self._constant.add(node)
        elif known in (*RESHAPES, "expand", "cat", "getitem"):
            # The result's shape may follow from a number that is written in the code.
            self.specialized |= known != "unsqueeze" and not (known == "getitem" and is_reshape(node))
        if isinstance(result, torch.Tensor):
            self._nodes[id(result)] = node
        for index, item in enumerate(result) if isinstance(result, tuple) else ():
            part = self._nodes[id(item)] = self.graph.call_method("__getitem__", (node, index))
            part.meta["example_value"] = item
        return result

    def _input(self, what: str, guard: Any) -> Any:
        with self.graph.inserting_after(self._last_input):
            node = self._last_input = self.graph.placeholder(f"input_{len(self.graph.nodes)}")
        if isinstance(guard, Opaque):
            raise Untraceable(f"{what} is a {guard.kind}, which could change unnoticed")
        if isinstance(guard, Child):
            return guard
        if (meta := as_meta(guard)) is None:
            if type(given := as_value(guard)) is list:
                self._lists.append(([*given], given))
            return given
        fake = node.meta["example_value"] = meta.empty()
        self._nodes[id(fake)] = node
        self._fakes.append((fake, type(fake)))
        # This is what `isinstance` asks of a subclass.
        vars(fake)["_is_param"] = guard[0] is torch.nn.Parameter
        vars(fake)["_wavenorm_globals"] = self.globals
        fake.__class__ = _strict_class(type(fake))
        return fake

    def _node(self, tensor: torch.Tensor) -> Node:
        if id(tensor) not in self._nodes:
            raise Untraceable("it uses a tensor that is neither an argument nor its own")
        return self._nodes[id(tensor)]

    def _is_constant(self, tensors: Sequence[torch.Tensor]) -> bool:
        return self._constant.issuperset(map(self._node, tensors))


@functools.cache
def _strict_class(kind: Any) -> Any:
    """Return a class of tensor that only torch may ask for what it lacks. The real tensor may have it."""

    def absent(_self: Any, name: str) -> Any:
        if _is_asked_by_the_module():
            raise Untraceable(f"it looks for {name} on a tensor, which could change unnoticed")
        raise AttributeError(name)

    def identity(self: Any) -> int:
        vars(self)["_wavenorm_globals"].tests_identity |= _is_asked_by_the_module()
        return id(self)

    return type(kind)(kind.__name__, (kind,), {"__getattr__": absent, "__hash__": identity})


def _is_asked_by_the_module() -> bool:
    """Return whether the caller's caller is no library's code."""
    return is_user_code(sys._getframe(2).f_globals.get("__name__"))


def _interceptors() -> tuple[Any, ...]:
    """Return what would act on a step after the trace has recorded it."""
    return torch_private.count_dispatch_modes(), torch_private.saved_tensors_hooks(True)


def _stand_in(module: torch.nn.Module, prefix: str, tracer: Tracer) -> Any:
    """Return an instance of the module's class that takes its attributes from the tracer."""
    kind: Any = type(module)
    stand_in = object.__new__(_stand_in_class(kind))
    object.__setattr__(stand_in, "_traced", (module, prefix, tracer))
    return stand_in


# A patched class equals its original.
@functools.lru_cache(None, typed=True)
def _stand_in_class(kind: Any) -> Any:
    def get(self: Any, name: str) -> Any:
        module, prefix, tracer = object.__getattribute__(self, "_traced")
        declared = inspect.getattr_static(kind, name, None)
        if name == "__class__":
            return kind
        if name != "__dict__" and name not in vars(module) and hasattr(type(declared), "__get__"):
            bound = declared.__get__(self, kind)
            if isinstance(declared, types.FunctionType | classmethod):
                tracer.guards.methods[f"{prefix}{name}.__func__"] = bound.__func__
            elif isinstance(declared, staticmethod):
                tracer.guards.methods[prefix + name] = bound
            else:
                tracer.guards.methods[f"{prefix}__class__.{name}"] = getattr(kind, name)
            return bound
        if not hasattr(module, name):
            tracer.guards.missing.add(prefix + name)
            raise AttributeError(name)
        with torch_private.DisableTorchFunction():
            return tracer.attribute(prefix + name, getattr(module, name))

    def absent(_self: Any, name: str) -> Any:
        raise AttributeError(name)

    def change(_self: Any, name: str, *_value: Any) -> None:
        raise Untraceable(f"it changes self.{name}")

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        module, prefix, _ = object.__getattribute__(self, "_traced")
        if (override := guard_of(module).override) is not None:
            raise Untraceable(f"self.{prefix[:-1]} {override}")
        return self.forward(*args, **kwargs)

    def look_up(_self: Any) -> Any:
        raise Untraceable("it compares or hashes modules, which a trace cannot follow")

    def equals(self: Any, other: Any) -> Any:
        return look_up(self) if isinstance(other, torch.nn.Module) else kind.__eq__(self, other)

    methods = {"__getattribute__": get, "__getattr__": absent, "__call__": call}
    identity = {"__hash__": look_up, "__eq__": equals}
    return derive(kind, {**methods, **identity, "__setattr__": change, "__delattr__": change})
