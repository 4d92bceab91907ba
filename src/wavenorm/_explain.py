"""`wavenorm.plan`: how a call would run, without running it."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from wavenorm._errors import ArgumentError
from wavenorm._plan import Plan
from wavenorm._rows import explain as rows
from wavenorm._rows.functional import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from wavenorm._target import Target, named_target

_PLANNERS: dict[Callable[..., Any], Callable[[Mapping[str, Any], Target | None], Plan]] = {
    layer_norm: functools.partial(rows.plan_call, centred=True),
    rms_norm: functools.partial(rows.plan_call, centred=False),
    add_layer_norm: functools.partial(rows.plan_call, centred=True),
    add_rms_norm: functools.partial(rows.plan_call, centred=False),
}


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
    for function, planner in _PLANNERS.items():
        if op is function or op == function.__name__:
            call = inspect.signature(function).bind(*args, **kwargs)
            call.apply_defaults()
            return planner(call.arguments, None if target is None else named_target(target))
    names = ", ".join(function.__name__ for function in _PLANNERS)
    raise ArgumentError(f"op must be one of wavenorm's {names}, but got {op!r}")
