"""One vocabulary for a graph's nodes, whether each is written as a function, a method or an operator."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from wavenorm._core.activations import ACTIVATIONS
from wavenorm._core.layout import known
from wavenorm._runtime.torch_private import FakeTensor, aten_parameters, can_guard

RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as")
PERMUTES = ("permute", "transpose", "movedim")
CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "double", "contiguous", "clone")
REDUCTIONS = ("mean", "sum", "var", "var_mean")
CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
GEMMS = ("linear", "matmul", "mm", "addmm", "bmm", *CONVOLUTIONS)
WRITES = ("setitem", "copy_")
# How far a norm or a GEMM looks for steps to take, which bounds the work for each.
MAX_STEPS = 32

_RUNNING = "input running_mean running_var weight bias training momentum eps"
# Each known call's parameters, in order. One that ends in "*" takes all further arguments.
_PARAMETERS = {
    # Activations with other parameters have their own lines below.
    **dict.fromkeys((*ACTIVATIONS, "hardswish", "mish", "selu"), "input inplace"),
    **dict.fromkeys(("mul", "div", "add", "sub", "matmul", "mm", "bmm", "type_as"), "input other"),
    **dict.fromkeys(("maximum", "minimum", "expand_as"), "input other"),
    **dict.fromkeys(("square", "sqrt", "rsqrt", "reciprocal", "abs", "round", "sigmoid", "tanh"), "input"),
    **dict.fromkeys(("neg", "exp", "t", "float", "half", "bfloat16", "double"), "input"),
    **dict.fromkeys((*RESHAPES, *PERMUTES, "expand"), "input sizes*"),
    **dict.fromkeys(("mean", "sum", "amax", "max"), "input dim keepdim dtype"),
    **dict.fromkeys(("var", "var_mean"), "input dim unbiased keepdim correction"),
    **dict.fromkeys(("batch_norm", "instance_norm"), f"{_RUNNING} cudnn_enabled"),
    **dict.fromkeys(CONVOLUTIONS, "input weight bias stride padding dilation groups"),
    **dict.fromkeys(("contiguous", "clone"), "input memory_format"),
    "to": "input other dtype device non_blocking copy memory_format layout",
    "type": "input dtype",
    "pow": "input exponent",
    "clamp": "input min max",
    "clamp_min": "input min",
    "getitem": "input index",
    "getattr": "input name",
    "dropout": "input p training inplace",
    "gelu": "input approximate",
    "elu": "input alpha inplace",
    "leaky_relu": "input negative_slope inplace",
    "hardtanh": "input min_val max_val inplace",
    "linear": "input weight bias",
    "addmm": "input mat1 mat2 beta alpha",
    "cat": "input dim",
    "normalize": "input p dim eps",
    "layer_norm": "input normalized_shape weight bias eps cudnn_enable",
    "rms_norm": "input normalized_shape weight eps",
    "group_norm": "input num_groups weight bias eps cudnn_enabled",
}
_ALIASES = {"multiply": "mul", "subtract": "sub", "clip": "clamp", "concat": "cat", "swapaxes": "transpose"}
_ALIASES |= dict.fromkeys(("divide", "truediv", "true_divide"), "div")
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "use_input_stats": "training", "train": "training"}
_KEYWORDS |= {"dims": "sizes", "shape": "sizes", "size": "sizes", "tensors": "input", "self": "input"}
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "pow")
# ATen's take their arguments in another order than torch.nn.functional's, and so do torch's own.
_REORDERED = ("batch_norm", "instance_norm", "to")
_FUNCTIONS = {
    getattr(module, name): name
    for module in (torch, F, operator)
    for each in (*_PARAMETERS, *_ALIASES)
    for name in (each, f"{each}_", f"i{each}")
    if callable(getattr(module, name, None)) and not (module is torch and name in _REORDERED)
} | {getattr: "getattr"}
# From torch 2.14 on, Dynamo writes these attributes as ops.
_ATTRIBUTES = {torch.ops.aten.numpy_T: "T", torch.ops.aten.mT: "mT"}


class Call(NamedTuple):
    """A known call, with its arguments by name. Any other node has an empty name."""

    name: str = ""
    arguments: Mapping[str, Any] = {}
    in_place: bool = False

    def get(self, name: str, default: Any = None) -> Any:
        """Return an argument."""
        return self.arguments.get(name, default)

    @property
    def input(self) -> Any:
        """The first argument."""
        return self.arguments["input"]

    def beside(self, operand: Node) -> Any:
        """Return the other operand of a binary call."""
        return self.get("other") if self.input is operand else self.input

    def commuted(self, name: str) -> list[tuple[Any, Any]]:
        """Return the two operands in both orders, or nothing if this is a call of another name."""
        return [(self.input, self.get("other")), (self.get("other"), self.input)] if self.name == name else []


def parse(node: Any) -> Call:
    """Return what a node calls."""
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return Call()
    if node.target in _ATTRIBUTES:
        return Call("getattr", {"input": node.args[0], "name": _ATTRIBUTES[node.target]})
    written = node.target if isinstance(node.target, str) else _FUNCTIONS.get(node.target, "")
    args, keywords = node.args, node.kwargs
    if (schema := aten_parameters(node.target)) is not None and (written := written_name(node)) in _REORDERED:
        args, keywords = (), {**dict(zip(schema, args, strict=False)), **keywords}
    name, parameters, reflected, gathers, in_place = _signature(written)
    args = args[::-1] if reflected else args
    args = (*args[:1], args[1:]) if gathers else args
    arguments = dict(zip(parameters, args, strict=False))
    for key, given in keywords.items():
        key = _KEYWORDS.get(key, key)
        if key in parameters or (given is not None and name in (*RESHAPES, *PERMUTES)):
            arguments[key] = given
        elif given is not None:
            # An argument that is not listed, such as `alpha` or `out`, makes it another computation.
            return Call()
    if len(args) > len(parameters) or "input" not in arguments:
        return Call()
    # What a rewrite has written has an example value only for its result, so no later match may look into it.
    if isinstance(input := arguments["input"], Node) and input.op.startswith("call") and value(input) is None:
        return Call()
    return Call(name, arguments, in_place or bool(arguments.get("inplace")))


def written_name(node: Node) -> str:
    """Return the name of what any node calls, without that of an operator's overload."""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return name.partition(".")[0] if node.op.startswith("call") else ""


def callable_of(node: Node) -> Any:
    """Return the function that a node calls, or the tensor's method as a function."""
    return getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target


@functools.cache
def _signature(written: str) -> tuple[str, list[str], bool, bool, bool]:
    """Return a call's name and parameters, and whether it is reflected, takes sizes and works in place."""
    name, reflected = written.strip("_"), False
    in_place = written.endswith("_") and not written.startswith("_")
    if name[:1] in ("r", "i") and name[1:] in _OPERATORS:
        name, reflected, in_place = name[1:], name[0] == "r", name[0] == "i"
    name = _ALIASES.get(name, name)
    parameters = _PARAMETERS.get(name, "")
    return name, parameters.rstrip("*").split(), reflected, parameters.endswith("*"), in_place


def value(argument: Any) -> Any:
    """Return a node's fake tensor or symbolic number, or any other argument as it is."""
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def is_tensor(argument: Any) -> bool:
    """Return whether an argument is a tensor's node."""
    return isinstance(argument, Node) and isinstance(value(argument), torch.Tensor)


def adds_one(node: Node) -> bool:
    """Return whether a node adds one to a tensor in place."""
    by_one = [(type(each), each) for each in node.args[1:]] == [(int, 1)] and not node.kwargs
    return (node.op, node.target) == ("call_method", "add_") and by_one and not node.users


def is_plain(tensor: Any) -> bool:
    """Return whether an example value is a strided tensor with no subclass or transform around it."""
    return type(tensor) is FakeTensor and tensor.layout == torch.strided and not tensor.is_nested


def is_plain_linear(node: Node) -> bool:
    """Return whether a node is `linear` on plain tensors, with a matrix of weights and any bias a vector."""
    call = parse(node)
    if call.name != "linear" or not all(is_plain(value(each)) for each in (node, *node.all_input_nodes)):
        return False
    weight, bias = value(call.get("weight")), value(call.get("bias"))
    return weight.dim() == 2 and (bias is None or bias.dim() == 1)


def shape(node: Node) -> tuple[int, ...]:
    """Return a tensor node's sizes, which may be symbolic."""
    # A size that was traced as a symbol may have been fixed since.
    return tuple(
        int(size) if isinstance(size, torch.SymInt) and size.node.expr.is_number else size
        for size in value(node).shape
    )


def hint(size: Any) -> int:
    """Return the size that the graph was traced with, without a guard, or 0 if only the data will tell."""
    return (size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def same(sizes: Sequence[int], others: Sequence[int]) -> bool:
    """Return whether two shapes are `known` to be equal."""
    return len(sizes) == len(others) and all(map(equal, sizes, others))


def equal(size: Any, other: Any) -> bool:
    """Return whether two sizes are `known` to be equal."""
    # A symbolic comparison is slow, and most are of a symbol with itself.
    symbolic = isinstance(size, torch.SymInt) and isinstance(other, torch.SymInt)
    return (symbolic and size.node.expr == other.node.expr) or known(size == other)


def number(argument: Any) -> float | None:
    """Return a constant that is written in the graph."""
    return float(argument) if isinstance(argument, int | float) else None


def specialize(argument: Any) -> float | None:
    """Return a number that seldom changes. If it is symbolic, a change then compiles the graph again."""
    found = value(argument)
    if isinstance(found, torch.SymFloat | torch.SymInt):
        return float(found) if can_guard(found) else None
    return number(found)


def is_dead_getitem(node: Node) -> bool:
    """Return whether a node unpacks a result that nothing uses."""
    return parse(node).name == "getitem" and not node.users


def only_user(node: Node) -> Node | None:
    """Return a node's user, if it has just one."""
    return next(iter(node.users)) if len(node.users) == 1 else None


def user_chain(node: Node) -> Iterator[Node]:
    """Yield a node's only user, then that one's, and so on, as far as a fusion could reach."""
    for _ in range(MAX_STEPS):
        if (user := only_user(node)) is None:
            return
        yield (node := user)


def is_cast(node: Any) -> bool:
    """Return whether a node is its input's values, in any float dtype and layout."""
    call = parse(node)
    if call.name == "dropout":
        return call.get("training", True) is False or call.get("p") == 0
    if call.name not in CASTS or not is_tensor(node):
        return False
    before, after = value(call.input), value(node)
    floats = all(each.is_floating_point() and each.dtype.itemsize > 1 for each in (before, after))
    return floats and before.device == after.device


def is_reshape(node: Any) -> bool:
    """Return whether a node is its input's values in the same order, in any shape."""
    # The views that a rewrite has written have no example values.
    call = parse(node) if is_tensor(node) else Call()
    if call.name == "getitem":
        index = call.get("index") if isinstance(call.get("index"), tuple) else (call.get("index"),)
        return is_tensor(call.input) and all(each in (None, ..., slice(None)) for each in index)
    return call.name in RESHAPES and not call.in_place and value(node).dtype == value(call.input).dtype


def is_view(node: Any) -> bool:
    """Return whether a node only rearranges or converts its input."""
    return is_cast(node) or is_reshape(node) or _is_permute(node)


def _is_permute(node: Any) -> bool:
    return is_tensor(node) and parse(node).name in PERMUTES and not parse(node).in_place


def _is_upcast(node: Any) -> bool:
    dtype = value(node).dtype if is_cast(node) else None
    return dtype is not None and torch.promote_types(value(parse(node).input).dtype, dtype) == dtype


def _skip(node: Any, skips: Callable[[Any], bool]) -> Any:
    for _ in range(MAX_STEPS):
        if not skips(node):
            break
        node = parse(node).input
    return node


def skip_upcasts(node: Any) -> Any:
    """Return the earliest node within reach with exactly the same values, before casts that round nothing."""
    return _skip(node, _is_upcast)


def skip_casts(node: Any, reshapes: bool = False) -> Any:
    """Return the node before any casts within reach, and before any reshapes too if asked."""
    return _skip(node, lambda each: is_cast(each) or (reshapes and is_reshape(each)))


def skip_views(node: Node, stop: Node | None = None) -> Node:
    """Return the node before all views and casts, or `stop` if that is among them."""
    while node is not stop and is_view(node):
        node = parse(node).input
    return node


def between(first: Node, *lasts: Node) -> frozenset[Node]:
    """Return the nodes that make some others from `first` alone, with those and without it."""
    found, waiting = {first}, list(lasts)
    while waiting:
        if (node := waiting.pop()) not in found and _holds_tensors(value(node)):
            found.add(node)
            # A view takes no more than a shape or a dtype from its other arguments.
            waiting += [parse(node).input] if is_view(node) else node.all_input_nodes
    return frozenset(found - {first})


def _holds_tensors(found: Any) -> bool:
    return isinstance(found, torch.Tensor | tuple | list) and not isinstance(found, torch.Size)


def permutation(node: Node) -> list[int] | None:
    """Return the input's axis for each of a node's, if it permutes them."""
    call = parse(node)
    if not _is_permute(node) or node.all_input_nodes != [call.input]:
        return None
    # Each axis has a size of its own, so the result's shape tells where it went.
    probe = torch.empty([axis + 2 for axis in range(len(shape(node)))], device="meta")
    keywords = {name: given for name, given in node.kwargs.items() if name != "input"}
    return [size - 2 for size in callable_of(node)(probe, *node.args[1:], **keywords).shape]


def activation(node: Any) -> str | None:
    """Return wavenorm's name for the activation that a node applies."""
    call = parse(node)
    if call.name == "gelu":
        return "gelu_tanh" if call.get("approximate") == "tanh" else "gelu"
    if call.name == "hardtanh":
        return "relu6" if (call.get("min_val"), call.get("max_val")) == (0, 6) else None
    if call.name == "leaky_relu":
        return call.name if specialize(call.get("negative_slope", 0.01)) == 0.01 else None
    return call.name if call.name in ACTIVATIONS else None
