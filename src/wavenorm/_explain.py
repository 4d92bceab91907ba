"""`wavenorm.plan`: how a call would run, without running it."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from wavenorm._errors import ArgumentError
from wavenorm._functions import FUNCTIONS, bind
from wavenorm._plan import Plan
from wavenorm._routing.explain import aligned_spec, plan_call, refusal
from wavenorm._rows import passes
from wavenorm._rows.norm import RowNorm
from wavenorm._target import Target, device_target, named_target


def plan(op: Callable[..., Any] | str, *args: Any, target: str | None = None, **kwargs: Any) -> Plan:
    """Return the launches and workspace of `op(*args, **kwargs)`, or why no kernel covers it.

    Bad arguments raise, as they would in the call.

    Args:
        op: A wavenorm function, or its name.
        *args: The function's arguments.
        target: A GPU such as "sm_90" or "gfx942". It need not be present, and the tensors may then
            be on any device, "meta" included. By default the plan is for the tensors' own device.
        **kwargs: The function's keyword arguments.
    """
    functions, gpu = (*FUNCTIONS, *passes.PASSES), None if target is None else named_target(target)
    for function in functions:
        if op is function or (isinstance(op, str) and op == function.__name__):
            if function in FUNCTIONS:
                return plan_call(*bind(function, args, kwargs), gpu)
            call = inspect.signature(function).bind(*args, **kwargs)
            call.apply_defaults()
            return _plan_pass(*passes.describe(function, call.arguments), gpu)
    names = ", ".join(function.__name__ for function in functions)
    raise ArgumentError(f"op must be one of wavenorm's {names}, but got {op!r}")


def _plan_pass(kind: type, norm: RowNorm, tensors: dict[str, torch.Tensor], target: Target | None) -> Plan:
    device = tensors["input"].device
    if (reason := refusal(norm, tensors.values(), device, target)) is not None:
        return Plan(None if target is None else target.name, reason)
    specs = {name: aligned_spec(tensor) for name, tensor in tensors.items()}
    return passes.plan_pass(kind, norm, specs, target or device_target(device))
