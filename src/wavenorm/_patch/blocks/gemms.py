"""What an eager graph can save around its GEMMs. Each pass changes a graph in place."""

import torch
from torch.fx import Graph, Node

from wavenorm._dispatch.autograd import overwrite_gradient
from wavenorm._rewrite.graph.aliasing import analysis, storages
from wavenorm._rewrite.graph.calls import is_tensor, only_user, parse, value
from wavenorm._rewrite.graph.edits import write_example
from wavenorm._rownorm.unnormed import glu


def share_casts(graph: Graph) -> None:
    """Cast a tensor once for all the GEMMs that autocast would each cast it for, as attention's three.

    Their gradients are then added in their own dtype, and cast back once.
    """
    for node in list(graph.nodes):
        if not is_tensor(node) or value(node).dtype != torch.float32:
            continue
        users = sorted(each for each in node.users if _casts(each, node))
        dtypes = {value(each).dtype for each in users}
        if (
            len(users) > 1
            and len(dtypes) == 1
            and not analysis(graph).first_conflict(users, storages(node), set())
        ):
            with graph.inserting_before(users[0]):
                cast = write_example("to", node, dtypes.pop())
            for each in users:
                each.replace_input_with(node, cast)


def reuse_gradients(graph: Graph) -> None:
    """Let a GLU's backward pass overwrite the gradient that a GEMM has just made for it alone."""
    for node in graph.find_nodes(op="call_function", target=glu):
        result, user = node, only_user(node)
        if user is not None and user.target == "contiguous":
            result, user = user, only_user(user)
        is_packed = len(node.args) == 1
        if not is_packed and parse(user).name == "linear" and parse(user).input is result:
            with graph.inserting_after(node):
                graph.call_function(overwrite_gradient, (node,))


def _casts(user: Node, node: Node) -> bool:
    call = parse(user)
    return call.name == "linear" and call.input is node and is_tensor(user) and value(user).itemsize == 2
