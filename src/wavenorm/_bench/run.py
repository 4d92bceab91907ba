"""Checks and times cases, and collects the results."""

import dataclasses
import functools
import importlib.metadata
from collections.abc import Callable, Sequence
from typing import Any

import torch

from wavenorm._accuracy import compare
from wavenorm._bench import timing
from wavenorm._bench.cases import EPS, HOST_CASE, OPS, Case
from wavenorm._bench.contenders import CONTENDERS
from wavenorm._explain import plan
from wavenorm._rows.functional import rms_norm


@dataclasses.dataclass
class Result:
    """One case. Times are (forward, backward) in µs, by contender, with one for "copy"."""

    case: str
    # What is wrong with wavenorm's answer. A case that has any is not timed.
    faults: list[str]
    times: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    # The peers that raised, and what.
    failures: dict[str, str] = dataclasses.field(default_factory=dict)

    def ratios(self, contender: str) -> tuple[float, float]:
        """Return a contender's times as multiples of the copy's."""
        (forward, backward), copy = self.times[contender], self.times["copy"]
        return forward / copy[0], backward / copy[1]


def environment(device: torch.device) -> dict[str, str]:
    """Name the device and the versions that a result depends on."""
    import triton

    found = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "Triton's interpreter"
    }
    found |= {"torch": torch.__version__, "triton": triton.__version__}
    for package in ("wavenorm", "liger-kernel", "fla-core", "quack-kernels"):
        for distribution in importlib.metadata.distributions(name=package):
            found[package] = distribution.version
    return found


def check(case: Case, device: torch.device) -> Result:
    """Check that kernels run a case, and hold their outputs and gradients to the accuracy rule."""
    function, arguments = OPS[case.op].function, {**case.tensors(device), **case.options()}
    if (reason := plan(function, **arguments).reason) is not None:
        return Result(str(case), [f"no kernel ran: {reason}"])
    wrong = [finding for finding in compare(function, (), arguments) if not finding.passed]
    return Result(
        str(case), [f"{each.name} is off by {each.error:.3g}, over {each.allowed:.3g}" for each in wrong]
    )


def add_times(
    result: Result, case: Case, peers: Sequence[str], device: torch.device, announce: Callable[[str], None]
) -> None:
    """Time a copy, wavenorm and each peer that offers the case."""
    forward, backward = (timing.copy_us(case.least_bytes(backward), device) for backward in (False, True))
    result.times["copy"] = forward, backward
    for name in ("wavenorm", *peers):
        announce(name)
        try:
            if (contender := CONTENDERS[name](case)) is not None:
                result.times[name] = timing.device_us(contender, case, device)
        except Exception as error:
            if name == "wavenorm":
                raise
            result.failures[name] = f"{type(error).__name__}: {error}".splitlines()[0]


def host_times(device: torch.device) -> dict[str, dict[str, float]]:
    """Time the host's share of a small eager RMSNorm, in µs, beside torch's own."""
    input, weight = HOST_CASE.tensors(device).values()
    grad, shape = HOST_CASE.activation(device), HOST_CASE.normalized_shape
    functions: dict[str, Callable[..., Any]] = {"wavenorm": rms_norm, "eager": torch.nn.functional.rms_norm}

    def step(function: Callable[..., Any]) -> Any:
        return torch.autograd.grad(function(input, shape, weight, EPS), (input, weight), grad)

    with torch.no_grad():
        forward = timing.host_us(
            [functools.partial(each, input, shape, weight, EPS) for each in functions.values()]
        )
    both = timing.host_us([functools.partial(step, each) for each in functions.values()])
    return {
        "forward, no grad": dict(zip(functions, forward, strict=True)),
        "forward + backward": dict(zip(functions, both, strict=True)),
    }
