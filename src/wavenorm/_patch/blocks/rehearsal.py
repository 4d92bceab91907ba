"""Finds all the kernels of a new capture before it runs, so that they compile side by side."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from wavenorm._core.schedule import Schedule
from wavenorm._core.target import device_target
from wavenorm._functions import FUNCTIONS, bind, passes_of
from wavenorm._patch.allowlist import is_user_code
from wavenorm._runtime.torch_private import FakeTensorMode, pytree, quiet_tracing

# Given a replacement for each global that a graph's code uses, returns the graph as a function.
Load = Callable[[Callable[[Any], Any]], Callable[..., Any]]


def rehearse(load: Load, inputs: Sequence[Any]) -> list[Schedule]:
    """Run a graph on fake tensors like its inputs. Return its calls' passes, as far as it gets."""
    schedules: list[Schedule] = []

    def watched(function: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            passes = passes_of(*bind(function, args, kwargs))
            schedules.extend(each.schedule(device_target(each.first.device)) for each in passes)
            return function(*args, **kwargs)

        if any(function is each for each in FUNCTIONS):
            return call
        # A user's function that is allowed in graphs must not run once more. Calling None ends the rehearsal.
        return None if inspect.isfunction(function) and is_user_code(function.__module__) else function

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        # The mode would keep a weak reference to a parameter, which `swap_tensors` refuses.
        return mode.from_tensor(tensor.detach().requires_grad_(tensor.requires_grad))

    mode = FakeTensorMode(allow_fallback_kernels=False)
    # Checkpointing must not see what this saves.
    unseen = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach)
    # A real constant ends it too, as does a size that only the data tells. The rest compile when called.
    with contextlib.suppress(Exception), quiet_tracing(), unseen:
        fakes = pytree.tree_map_only(torch.Tensor, fake, inputs)
        with mode:
            load(watched)(*fakes)
    return schedules
