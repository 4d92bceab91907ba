"""`wavenorm.plan`: how a call would run, as an object that can be shown, compiled and executed."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from wavenorm._core.errors import ArgumentError
from wavenorm._core.layout import Metas, placed
from wavenorm._core.schedule import Buffers, Launch, Pass, Schedule
from wavenorm._core.target import Target, device_target, named_target
from wavenorm._dispatch import executables, modes
from wavenorm._dispatch.family import Norm
from wavenorm._dispatch.runner import Runner
from wavenorm._functions import FUNCTIONS, arguments_of, bind, passes_of
from wavenorm._rownorm import passes
from wavenorm._runtime.resources import Resources, read_resources
from wavenorm._runtime.torch_private import pytree

# Plans of release 0.1.0 always read `mod_shift` and wrote its gradient, and callers may rely on that.
KEPT_IN_PLANS = ("mod_shift",)


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a call would run. `wavenorm.plan` makes one, and `print` shows it.

    Attributes:
        target: The GPU that it is for, or None if the call has none.
        reason: Why no kernel covers the call, or None if one does.
        launches: The kernel launches, in order.
        backward: The backward pass's plan, if an input requires a gradient.
    """

    target: str | None
    reason: str | None = None
    launches: tuple[Launch, ...] = ()
    backward: "Plan | None" = None
    _buffers: Buffers = dataclasses.field(default_factory=Buffers, repr=False)
    _source: Pass | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def applicable(self) -> bool:
        """Whether kernels cover the call. If not, it runs the plain PyTorch reference."""
        return self.reason is None

    @property
    def workspace_bytes(self) -> int:
        """The temporary memory that the launches need, beside their inputs and outputs."""
        return self._buffers.workspace_bytes

    @property
    def inputs(self) -> dict[str, torch.Tensor]:
        """The tensors that it reads, by name, as meta tensors with their strides."""
        return _as_meta(self._buffers.inputs)

    @property
    def outputs(self) -> dict[str, torch.Tensor]:
        """The tensors that it writes, likewise."""
        return _as_meta(self._buffers.outputs)

    def compile(self) -> tuple[Resources, ...]:
        """Compile the launches into Triton's cache, and return what each uses. The GPU may be absent."""
        from wavenorm._runtime import offline, trial

        schedule = self._schedule()
        target = named_target(schedule.target)
        trial.check_compiles(target)
        return tuple(
            read_resources(offline.compile_launch(each, schedule.buffers, target), each, target)
            for each in schedule.launches
        )

    def execute(self, tensors: Mapping[str, torch.Tensor], workspace: torch.Tensor | None = None) -> None:
        """Run the launches, with no allocation and no autograd.

        Args:
            tensors: A tensor for each of `inputs` and `outputs`, laid out as those are.
            workspace: At least `workspace_bytes` of uint8, if that is not 0.
        """
        self._runner.run(tensors, workspace)

    def _schedule(self) -> Schedule:
        if self.reason is not None or self.target is None:
            raise ArgumentError(f"the plan is not applicable: {self.reason}")
        return Schedule(self.target, self._buffers, self.launches, source=self._source)

    @functools.cached_property
    def _runner(self) -> Runner:
        return Runner(self._schedule())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_runner"}

    def __str__(self) -> str:
        if not self.applicable:
            return f"not applicable: {self.reason}"
        lines = []
        first = "backward" if "grad_output" in self._buffers.inputs else "forward"
        for name, plan in ((first, self), ("backward", self.backward)):
            if plan is not None and not plan.applicable:
                lines.append(f"{name} {plan}")
            elif plan is not None:
                lines.append(f"{name} on {plan.target}, {plan.workspace_bytes:,} bytes of workspace")
                lines += [f"  {launch}" for launch in plan.launches]
        return "\n".join(lines)


def _as_meta(metas: Metas) -> dict[str, torch.Tensor]:
    return {name: meta._replace(device=torch.device("meta")).empty() for name, meta in metas.items()}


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
    return plan_for(None if target is None else named_target(target), op, args, kwargs)


def plan_for(
    target: Target | None, op: Callable[..., Any] | str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Plan:
    """Do what `plan` does, for a target that may be a present GPU's."""
    functions = {each.__name__: each for each in (*FUNCTIONS, *passes.PASSES)}
    function: Any = functions.get(op) if isinstance(op, str) else op
    if not any(function is each for each in functions.values()):
        raise ArgumentError(f"op must be one of wavenorm's {', '.join(functions)}, but got {op!r}")
    if function in FUNCTIONS:
        family, tensors, norm = bind(function, args, kwargs)
        reason = _refusal(norm, tensors.values(), target) or executables.gradient_refusal(
            family, norm, tensors
        )
        sources = [] if reason else passes_of(family, tensors, norm, KEPT_IN_PLANS)
    else:
        options, tensors = passes.gather(function, arguments_of(function, args, kwargs))
        sources = [passes.checked(options, placed(tensors))]
        reason = _refusal(sources[0].norm, tensors.values(), target)
    if reason is not None:
        return Plan(None if target is None else target.name, reason)
    forward, *backward = (each.schedule(target or device_target(each.first.device)) for each in sources)
    return as_plan(forward, *(backward if forward.reason is None else ()))


def as_plan(forward: Schedule, backward: Schedule | None = None) -> Plan:
    """Return what the planners made as the public object."""
    gradients = None if backward is None else as_plan(backward)
    return Plan(forward.target, forward.reason, forward.launches, gradients, forward.buffers, forward.source)


def _refusal(norm: Norm, tensors: Collection[torch.Tensor], target: Target | None) -> str | None:
    """Return why no kernel takes these tensors, on a target or else on their own device."""
    reason = modes.unsupported_subclass(tensors) or executables.dtype_refusal(norm, tensors)
    if reason is None and target is None:
        return (
            modes.DISABLED if modes.disabled() else modes.unsupported_device(next(iter(tensors)).device.type)
        )
    return reason


pytree.register_dataclass(Plan, serialized_type_name="wavenorm.Plan")
