"""The five calls that multiply matrices, in one form."""

from typing import NamedTuple

from torch.fx import Node

from wavenorm._dispatch.modes import unsupported_dtype
from wavenorm._rewrite.gemms import indexing
from wavenorm._rewrite.gemms.indexing import IndexMap
from wavenorm._rewrite.graph.calls import is_plain, is_tensor, number, parse, shape, value
from wavenorm._rewrite.graph.decision import DeclinedError

# Each call's left operand, right operand and bias.
GEMM_CALLS = {
    "linear": ("input", "weight", "bias"),
    "addmm": ("mat1", "mat2", "input"),
    **dict.fromkeys(("mm", "bmm", "matmul"), ("input", "other", "")),
}
# In a node's metadata, why an earlier pass has left a GEMM of any kind as it is.
REFUSAL = "wavenorm_refusal"


class GemmCall(NamedTuple):
    """A call, and the index maps of its operands and its result."""

    node: Node
    left: Node
    right: Node
    bias: Node | None
    left_map: IndexMap
    right_map: IndexMap
    output_map: IndexMap


def match_gemm(node: Node) -> GemmCall:
    """Describe a call of one of `GEMM_CALLS`, or raise if the kernel cannot stand for it."""
    call = parse(node)
    left, right, bias = map(call.get, GEMM_CALLS[call.name])
    if not (is_tensor(node) and is_tensor(left) and is_tensor(right)) or call.in_place:
        raise DeclinedError("it does not multiply two tensors into a new one")
    if not is_plain(value(node)):
        raise DeclinedError("the kernel takes plain strided tensors")
    if value(node).requires_grad:
        raise DeclinedError(
            "it needs gradients, and the fused kernel has no backward pass; to infer, use torch.no_grad()"
        )
    if (reason := unsupported_dtype([value(node).dtype])) is not None:
        raise DeclinedError(reason)
    if any(number(call.get(name, 1)) != 1 for name in ("alpha", "beta")):
        raise DeclinedError("its alpha or beta is not 1")
    sizes, rank = shape(node), len(shape(node))
    if len(shape(right)) < 2 or (len(shape(left)) < 2 < len(shape(right))):
        raise DeclinedError("one of its operands is a vector")
    k = shape(left)[-1]
    if not (isinstance(k, int) and isinstance(sizes[-1], int)):
        raise DeclinedError("its K or its N is dynamic, and only M and the batches may be")

    batch = range(rank - 2 if len(shape(right)) > 2 else 0)
    output_map = indexing.whole(sizes, batch, range(len(batch), rank - 1), [rank - 1])
    # Each operand is broadcast to the result's batches.
    left_map = output_map._replace(second=(indexing.Axis(rank - 1, k),))
    last = (sizes[-1], k) if call.name == "linear" else (k, sizes[-1])
    n_axis, k_axis = ([len(batch) + each] for each in ((0, 1) if call.name == "linear" else (1, 0)))
    right_sizes = (*sizes[: len(batch)], *last)
    right_map = indexing.whole(right_sizes, batch, n_axis, k_axis)
    left_read = indexing.broadcast(left_map, (*sizes[:-1], k), shape(left))
    right_read = indexing.broadcast(right_map, right_sizes, shape(right))
    if left_read is None or right_read is None:
        raise DeclinedError("whether its operands are broadcast depends on the data")
    return GemmCall(node, left, right, bias, left_read, right_read, output_map)
