"""`wavenorm.plan`: how a call would run, without running it."""

from collections.abc import Callable
from typing import Any

from wavenorm._errors import ArgumentError
from wavenorm._functions import FUNCTIONS, bind
from wavenorm._plan import Plan
from wavenorm._routing.explain import plan_call
from wavenorm._target import named_target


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
    for function in FUNCTIONS:
        if op is function or (isinstance(op, str) and op == function.__name__):
            return plan_call(*bind(function, args, kwargs), None if target is None else named_target(target))
    names = ", ".join(function.__name__ for function in FUNCTIONS)
    raise ArgumentError(f"op must be one of wavenorm's {names}, but got {op!r}")
