"""Sees to it that a declined GEMM goes to the vendor's BLAS, against which it was judged.

Inductor turns a GEMM of `int8.to(x.dtype)` that is then scaled into `aten._weight_int8pack_mm`, whose GPU
kernel has no matrix instruction. However either step is spelled, it does not do so for a weight of int16.
"""

import contextlib

import torch
from torch.fx import Graph

from wavenorm._rewrite.graph.calls import CASTS, is_plain, parse, value
from wavenorm._rewrite.graph.decision import DeclinedError
from wavenorm._rewrite.graph.edits import write_example
from wavenorm._rewrite.norms.profit import BackendPolicy


def keep_with_blas(graph: Graph, policy: BackendPolicy) -> None:
    """Convert int8 to floats by way of int16. That is exact, and Inductor makes one kernel of both casts."""
    for cast in graph.nodes:
        if (call := parse(cast)).name not in CASTS or not (
            is_plain(value(cast)) and is_plain(value(call.input))
        ):
            continue
        if value(call.input).dtype == torch.int8 and value(cast).is_floating_point():
            with contextlib.suppress(DeclinedError), graph.inserting_before(cast):
                policy.check_device(value(cast).device)
                cast.replace_input_with(call.input, write_example("to", call.input, torch.int16))
