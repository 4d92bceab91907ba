"""The method: device time with the host hidden and the cache defeated, and host time."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from wavenorm._bench.cases import Case
from wavenorm._bench.contenders import Contender

Call = Callable[[], Any]

_CALLS = 12
_ROUNDS = 5
_ROTATED_BYTES = 300_000_000
_HOST_CALLS = 200
_HOST_ROUNDS = 21


def _sets(nbytes: int) -> int:
    """Return how many sets of tensors defeat the cache. One for each timed call is always enough."""
    return min(max(2, -(-_ROTATED_BYTES // nbytes)), _CALLS * _ROUNDS)


def _device_us(calls: Sequence[Call]) -> float:
    """Time calls in rotation, queued while the GPU sleeps. Results are kept, so outputs rotate too."""
    results = [call() for call in calls]
    turns = itertools.cycle(enumerate(calls))
    sleep_cycles = 2_000_000
    times: list[float] = []
    while len(times) < _ROUNDS:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(sleep_cycles)
        start.record()
        for index, call in itertools.islice(turns, _CALLS):
            results[index] = call()
        end.record()
        woke_early = start.query()
        end.synchronize()
        if not woke_early:
            times.append(start.elapsed_time(end) * 1e3 / _CALLS)
        elif (sleep_cycles := 2 * sleep_cycles) > 2**31:
            raise RuntimeError("the call waits for the GPU, so its host time cannot be hidden")
    return statistics.median(times)


def copy_us(nbytes: int, device: torch.device) -> float:
    """Time a copy that reads and writes `nbytes` in all."""
    sources = [torch.randn(max(nbytes // 8, 1), device=device) for _ in range(_sets(nbytes))]
    return _device_us([functools.partial(torch.empty_like(source).copy_, source) for source in sources])


def _backward(contender: Contender, case: Case, tensors: dict[str, torch.Tensor]) -> Call:
    result = contender(**tensors)
    outputs = result if isinstance(result, tuple) else (result,)
    grads = [case.activation(output.device) for output in outputs]
    leaves = [tensor for tensor in tensors.values() if tensor.requires_grad]
    return functools.partial(torch.autograd.grad, outputs, leaves, grads, retain_graph=True)


def device_us(contender: Contender, case: Case, device: torch.device) -> tuple[float, ...]:
    """Time a training step's forward pass, and any backward pass for every input."""
    sets = [case.tensors(device) for _ in range(_sets(case.least_bytes(backward=False)))]
    forward = _device_us([functools.partial(contender, **tensors) for tensors in sets])
    if True not in case.passes:
        return (forward,)
    return forward, _device_us([_backward(contender, case, tensors) for tensors in sets])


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
