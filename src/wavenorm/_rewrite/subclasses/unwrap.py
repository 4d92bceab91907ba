"""The pass: put a subclass's own steps in the place of each GEMM that takes it as a weight."""

import contextlib
from typing import Any

from torch.fx import Graph, Node

from wavenorm._rewrite.gemms.match import GEMM_CALLS, REFUSAL
from wavenorm._rewrite.graph.aliasing import analysis, forget_analysis, storages, tensors_in
from wavenorm._rewrite.graph.calls import is_plain, is_tensor, parse, same, shape, value, written_name
from wavenorm._rewrite.graph.decision import DeclinedError
from wavenorm._rewrite.graph.edits import erase_unused, write_example
from wavenorm._rewrite.graph.examples import under_their_autocast
from wavenorm._rewrite.norms.profit import BackendPolicy
from wavenorm._rewrite.subclasses.inline import FLOAT_GEMMS, Inliner
from wavenorm._rewrite.subclasses.record import Step, record
from wavenorm._runtime.torch_private import is_wrapper_subclass, on_fake_tensors, transformed

# What tells a report which module a node is from.
_ORIGIN = ("nn_module_stack", "stack_trace")


def unwrap_weights(graph: Graph, policy: BackendPolicy) -> None:
    """Rewrite a graph in place. A GEMM that stays with the subclass, or with a vendor's op, is told why."""
    calls = [node for node in graph.nodes if _has_wrapped_weight(node)]
    if not calls or transformed() or analysis(graph).has_tangents:
        return
    for node in calls:
        _give_rows(node)
    changed, shared = analysis(graph).written, _shared_steps(graph, calls)
    with contextlib.ExitStack() as stack:
        for node in under_their_autocast(graph, stack):
            if node in shared:
                _unwrap(node, policy, changed, shared[node])
    forget_analysis(graph)


def _unwrap(node: Node, policy: BackendPolicy, changed: set[int], shared: dict[Any, Node]) -> None:
    input, weight, _ = map(parse(node).get, GEMM_CALLS[parse(node).name])
    try:
        policy.check_device(value(node).device)
        # The alias analysis cannot tell that this changes the tensors inside it.
        if storages(weight) & changed:
            raise DeclinedError("the graph changes it")
        _inline(node, input, shared)
    except DeclinedError as reason:
        # Its own op may change the input.
        shared.clear()
        node.meta[REFUSAL] = f"its {type(value(weight)).__name__} keeps its own op, since {reason}"


def _shared_steps(graph: Graph, calls: list[Node]) -> dict[Node, dict[Any, Node]]:
    """Give calls on one input the same dict, as long as nothing between them may change that input."""
    found, last = dict[Node, dict[Any, Node]](), dict[Node, Node]()
    for node in calls:
        input = parse(node).get(GEMM_CALLS[parse(node).name][0])
        before, last[input] = last.get(input, node), node
        conflict = analysis(graph).first_conflict((before, node), storages(input), set())
        found[node] = found.get(before, {}) if conflict is None else {}
    return found


def _has_wrapped_weight(node: Node) -> bool:
    if (call := parse(node)).name not in GEMM_CALLS or call.in_place or not is_plain(value(node)):
        return False
    input, weight, _ = map(call.get, GEMM_CALLS[call.name])
    takes_rows = is_tensor(input) and is_plain(value(input)) and len(shape(input)) > (call.name != "linear")
    return takes_rows and is_wrapper_subclass(value(weight)) and not value(node).requires_grad


def _give_rows(call: Node) -> None:
    """Make a call on a vector a call on one row."""
    if len(shape(call)) == 1:
        input, result, users = parse(call).input, value(call), [*call.users]
        with call.graph.inserting_before(call):
            call.replace_input_with(input, write_example("unsqueeze", input, 0))
        call.meta["example_value"] = result.unsqueeze(0)
        with call.graph.inserting_after(call):
            vector = write_example("squeeze", call, 0)
        for user in users:
            user.replace_input_with(call, vector)
        forget_analysis(call.graph)


def _inline(node: Node, input: Node, shared: dict[Any, Node]) -> None:
    steps, result = record(node)
    if not any(step.name in FLOAT_GEMMS or _quantizes(step) for step in steps):
        names = dict.fromkeys(step.name for step in steps if not getattr(step.operator, "is_view", False))
        raise DeclinedError(f"it calls {', '.join(names)}, whose format the kernel cannot read")
    with node.graph.inserting_before(node), on_fake_tensors(tensors_in(node)):
        inliner = Inliner(node, input, shared)
        try:
            for step in steps:
                inliner.take(step)
            _replace(node, inliner.node_of(result))
        finally:
            erase_unused(inliner.written)
    for each in inliner.written:
        each.meta = {name: node.meta[name] for name in _ORIGIN if name in node.meta} | each.meta
    for each in inliner.matrix_calls:
        each.meta[REFUSAL] = f"its operands are quantized, so it stays with the vendor's {written_name(each)}"


def _quantizes(step: Step) -> bool:
    """Return whether a step casts floats to 8 bits."""
    return step.name == "_to_copy" and step.args[0].is_floating_point() and step.result.itemsize == 1


def _replace(node: Node, new: Node) -> None:
    old, found = value(node), value(new)
    if not (old.dtype == found.dtype and same(old.shape, found.shape)):
        raise DeclinedError("its result has another dtype or shape once it is unwrapped")
    if not (old.is_contiguous() and found.is_contiguous()):
        raise DeclinedError("its result is not contiguous")
    # Later nodes' example values are views of the old one, and the alias analysis goes by those.
    new.meta["example_value"] = old
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)
