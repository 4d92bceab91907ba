"""Whether one call can stand for a match's nodes, at the place of the last, in a graph that mutates."""

import functools
import inspect
import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch._C import _functorch
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from wavenorm._channels.norm import SIGNED
from wavenorm._rewrite.calls import is_cast, is_idle, is_tensor, is_view, parse, value
from wavenorm._rewrite.match import DeclinedError, Match

# Where functions live whose names and `out` arguments tell whether they mutate.
_TRANSPARENT = (
    "torch",
    "torch._C._nn",
    "torch._C._linalg",
    "torch.nn.functional",
    "_operator",
    "builtins",
    "math",
)
_ASSIGNMENTS = {
    operator.setitem,
    *(getattr(operator, name) for name in operator.__all__ if name.startswith("i")),
}
_ASSIGNMENTS -= {operator.index, operator.inv, operator.invert, operator.is_, operator.is_not}
# Parts of the names of functions that may write an argument, though they do not end in an underscore.
_WRITING = ("_norm", "embedding", "with_noise", "fake_quant")
_DIFFERENTIATING = ("grad", "backward", "retain_grad")
_RESTRIDING = ("squeeze_", "unsqueeze_", "transpose_", "swapaxes_", "t_", "resize_", "as_strided_", "detach_")


def absorbed(match: Match) -> set[Node]:
    """Return the nodes between a match's operands and its results."""
    found, operands = set(), match.operands
    waiting = [match.result, *match.others.values()]
    while waiting:
        node = waiting.pop()
        if node not in found and node not in operands and _tensors(node):
            found.add(node)
            # A view takes no more than a shape or a dtype from its other arguments.
            waiting += [parse(node).input] if is_view(node) else node.all_input_nodes
    return found


def place(match: Match) -> Node:
    """Return the node before which the call goes."""
    if "smooth_scale" in match.tensors:
        return next(iter(match.result.users))
    return match.result


def early_casts(match: Match) -> list[Node]:
    """Return the casts of a match's sum that come before its call, and that nothing needs until after it."""
    total, last = match.others.get("sum"), place(match)
    casts = (user for user in total.users if is_cast(user) and parse(user).input is total) if total else ()
    return [cast for cast in casts if cast < last and all(user > last for user in cast.users)]


def check(match: Match) -> None:
    """Raise unless replacing the match changes nothing that another node sees."""
    inside, last = absorbed(match), place(match)
    results = {match.result, *match.others.values()}
    if not results.isdisjoint(match.operands):
        raise DeclinedError("one of its results is also one of its operands")
    derived = {match.input}
    for node in sorted(inside):
        if not derived.isdisjoint(node.all_input_nodes):
            derived.add(node)
            outside = [user for user in node.users if user not in inside and not is_idle(user)]
            if outside and node not in results and not (is_view(node) and _is_input(node, match)):
                raise DeclinedError("one of its steps has another user")
            if node in results and any(user < last and user not in early_casts(match) for user in outside):
                raise DeclinedError("its sum is used before the norm is done")
    if match.takes_bias and not inside.issuperset(match.input.users):
        raise DeclinedError("its convolution has another user")
    running = [each.node for name, each in match.tensors.items() if name.startswith("running")]
    check_steps(inside, match.operands, running, match.input if match.takes_bias else None)
    if match.trains:
        _check_backward(match)


def has_tangents(graph: Graph) -> bool:
    """Return whether a graph uses forward-mode autograd, for which the ops have no rule."""
    return _survey(graph).has_tangents


def _check_backward(match: Match) -> None:
    survey, last, kept = _survey(match.result.graph), place(match), _storages(*_kept(match))
    if any(node > last and storages & kept for node, storages in survey.writes):
        raise DeclinedError("a tensor that its backward pass would keep is changed in place later")
    # The call's sum is its output's sibling, so the output's gradient does not pass through it.
    if "sum" in match.others and _storages(match.others["sum"]) & survey.observed:
        raise DeclinedError("a hook or a call of autograd takes its sum's gradient")


def _kept(match: Match) -> list[Node]:
    """Return the nodes whose values the call keeps for its backward pass."""
    activation = match.options.get("activation")
    keeps_output = not match.is_row and match.has("post_residual") and activation in SIGNED
    bends = activation is not None or (match.has("gate") and not match.has("gate_first"))
    unused = {"residual", "running_mean", "running_var", *["post_residual"] * (keeps_output or not bends)}
    operands = [operand.node for name, operand in match.tensors.items() if name not in unused]
    return [match.others.get("sum", match.input), *operands, *[match.result] * keeps_output]


def check_steps(
    steps: Collection[Node], operands: Sequence[Node], written: Sequence[Node] = (), first: Node | None = None
) -> None:
    """Raise unless some steps, from `first` on, can all be taken at the place of the last."""
    if any(parse(node).in_place and not _is_private(node) for node in steps):
        raise DeclinedError("one of its steps changes a tensor that is used elsewhere")
    touched, changed = _storages(*steps, *operands), _storages(*written)
    node, end = first or min(steps), max(steps)
    if touched & _survey(end.graph).restrided:
        raise DeclinedError("the shape of one of its tensors changes in place")
    while node is not end:
        if node not in steps and (
            _switches_mode(node) or touched & _mutated(node) or changed & _storages(*_arguments(node))
        ):
            raise DeclinedError(f"{node.name} comes between its steps, and may change what they read")
        node = node.next


def _is_input(node: Node, match: Match) -> bool:
    """Return whether a view is of the call's input. Such a view stays for its other users."""
    while is_view(node) and node is not match.input:
        node = parse(node).input
    return node is match.input and not match.takes_bias


def _is_private(node: Node) -> bool:
    """Return whether an in-place call changes a tensor that was made for it alone."""
    while True:
        target = parse(node).input
        if not is_tensor(target) or len(target.users) > 1 or not parse(target).name:
            return False
        if _storages(target).isdisjoint(_storages(*target.all_input_nodes)):
            return True
        node = target


def _tensors(*nodes: Node) -> list[torch.Tensor]:
    return [
        each for each in pytree.tree_leaves([value(node) for node in nodes]) if isinstance(each, torch.Tensor)
    ]


def _storages(*nodes: Node) -> set[int]:
    tensors = map(_unwrapped, _tensors(*nodes))
    return {each.untyped_storage()._cdata for each in tensors if each.layout == torch.strided}


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor inside any of `torch.func`'s wrappers, which have no storage of their own."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def _arguments(node: Node) -> list[Node]:
    return node.all_input_nodes if node.op.startswith("call") else []


def _name(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def _switches_mode(node: Node) -> bool:
    """Return whether a call is made for its effect alone, as those that switch autocast or autograd are."""
    return (
        node.op == "call_function"
        and not _tensors(node, *node.all_input_nodes)
        and (
            getattr(node.target, "__module__", None) not in ("_operator", "builtins", "math")
            and not isinstance(value(node), torch.SymInt | torch.SymFloat | torch.SymBool)
        )
    )


def _mutated(node: Node) -> set[int]:
    """Return the storages that a node may write. One that is not understood may write all that it gets."""
    call, name = parse(node), _name(node)
    if call.name in ("batch_norm", "instance_norm"):
        return _storages(call.get("running_mean"), call.get("running_var"))
    if call.name:
        return _storages(call.input) if call.in_place else set()
    transparent = node.op == "call_method" or getattr(node.target, "__module__", None) in _TRANSPARENT
    doubtful = any(part in name for part in _WRITING)
    return _storages(*_arguments(node)) if doubtful or not transparent else _written(node)


def _written(node: Node) -> set[int]:
    """Return the storages that a node is known to write."""
    if not node.op.startswith("call"):
        return set()
    if (call := parse(node)).name:
        return _storages(call.input) if call.in_place else set()
    name = _name(node)
    in_place = name.endswith("_") and (not name.endswith("__") or name.startswith(("__i", "__set")))
    if in_place or node.target in _ASSIGNMENTS or _by_name(node).get("inplace"):
        return _storages(*pytree.tree_leaves(node.args[:1] or node.kwargs))
    return _storages(*pytree.tree_leaves(node.kwargs.get("out")))


def _by_name(node: Node) -> dict[str, object]:
    """Return a call's keyword arguments, and its others too if it calls a Python function."""
    names = inspect.signature(node.target).parameters if inspect.isfunction(node.target) else ()
    return dict(zip(names, node.args, strict=False), **node.kwargs)


class _Survey(NamedTuple):
    """What a graph does anywhere. No rewrite adds to it."""

    # Storages of tensors whose example values tell only their last shape.
    restrided: set[int]
    # Storages of tensors whose gradients are hooked or asked for.
    observed: set[int]
    writes: list[tuple[Node, set[int]]]
    has_tangents: bool


@functools.lru_cache(1)
def _survey(graph: Graph) -> _Survey:
    calls = {node: _name(node) for node in graph.nodes if node.op.startswith("call")}
    observers = (node for node, name in calls.items() if "hook" in name or name in _DIFFERENTIATING)
    return _Survey(
        _storages(*(node for node, name in calls.items() if name in _RESTRIDING)),
        _storages(*(each for node in observers for each in node.all_input_nodes)),
        [(node, storages) for node in calls if (storages := _written(node))],
        any("dual" in name.split("_") for name in calls.values()),
    )
