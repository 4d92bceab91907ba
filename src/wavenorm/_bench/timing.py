"""A case's device time in both passes, and a call's host time."""

import functools
import statistics
import time
from collections.abc import Sequence

import torch

from wavenorm import _timing
from wavenorm._bench.cases import Case
from wavenorm._bench.contenders import Contender
from wavenorm._bench.products import ProductCase
from wavenorm._timing import Call

_HOST_CALLS = 200
_HOST_ROUNDS = 21


def _backward(contender: Contender, case: Case, tensors: dict[str, torch.Tensor]) -> Call:
    result = contender(**tensors)
    outputs = result if isinstance(result, tuple) else (result,)
    grads = [case.activation(output.device) for output in outputs]
    leaves = [tensor for tensor in tensors.values() if tensor.requires_grad]
    return functools.partial(torch.autograd.grad, outputs, leaves, grads, retain_graph=True)


def device_us(contender: Contender, case: Case | ProductCase, device: torch.device) -> tuple[float, ...]:
    """Time a training step's forward pass, and any backward pass for every input."""
    sets = [case.tensors(device) for _ in range(_timing.sets(case.least_bytes(backward=False)))]
    forward = _timing.device_us([functools.partial(contender, **tensors) for tensors in sets])
    if isinstance(case, ProductCase) or True not in case.passes:
        return (forward,)
    return forward, _timing.device_us([_backward(contender, case, tensors) for tensors in sets])


def host_us(calls: Sequence[Call]) -> list[float]:
    """Time how long each call holds the host. Rounds interleave, since a host's speed drifts."""

    def one_round(call: Call) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_HOST_CALLS):
            call()
        return (time.perf_counter() - start) * 1e6 / _HOST_CALLS

    rounds = [[one_round(call) for call in calls] for _ in range(_HOST_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
