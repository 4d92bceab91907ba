"""What every planner returns: buffers and launches, or a refusal."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from wavenorm._kernels.arguments import Link
from wavenorm._layout import Spec


@dataclasses.dataclass(frozen=True)
class Launch:
    """One kernel launch.

    Attributes:
        kernel: The kernel's name.
        grid: Programs along each axis.
        num_warps: Waves in a program.
        tile: The (rows, columns) that a program holds at once.
    """

    kernel: str
    grid: tuple[int, ...]
    num_warps: int
    tile: tuple[int, int]
    # The kernel's first argument, whose operands name their tensors, and then all the others.
    _operands: tuple[Any, ...] = dataclasses.field(repr=False)
    _arguments: tuple[Any, ...] = dataclasses.field(repr=False)
    # Further options for Triton's compiler.
    _options: tuple[tuple[str, Any], ...] = dataclasses.field(default=(), repr=False)
    # Whether it may start before the previous launch ends.
    _early: bool = dataclasses.field(default=True, repr=False)
    # Which of its neighbours it does overlap on the plan's target.
    _link: Link = dataclasses.field(default=Link(), repr=False)

    @property
    def _all_arguments(self) -> tuple[Any, ...]:
        return (self._operands, *self._arguments, self._link)

    def __str__(self) -> str:
        grid = " x ".join(map(str, self.grid))
        return f"{self.kernel}: grid {grid}, {self.num_warps} warps, tile {self.tile[0]} x {self.tile[1]}"


@dataclasses.dataclass(frozen=True)
class Buffers:
    """The tensors of a plan, by name."""

    inputs: Mapping[str, Spec] = dataclasses.field(default_factory=dict)
    outputs: Mapping[str, Spec] = dataclasses.field(default_factory=dict)
    scratch: Mapping[str, Spec] = dataclasses.field(default_factory=dict)
    # Inputs that the kernels read from a copy with other strides.
    copies: Mapping[str, Spec] = dataclasses.field(default_factory=dict)
    # Inputs that the kernels write to.
    updated: tuple[str, ...] = ()
    # Results of which the kernels write only a part, and the value that the rest gets.
    filled: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def spec(self, name: str) -> Spec:
        """Describe a tensor as the kernels see it."""
        return {**self.inputs, **self.copies, **self.outputs, **self.scratch}[name]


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

    @property
    def applicable(self) -> bool:
        """Whether kernels cover the call. If not, it runs the plain PyTorch reference."""
        return self.reason is None

    @property
    def workspace_bytes(self) -> int:
        """The temporary memory that the launches need, beside their inputs and outputs."""
        buffers = self._buffers
        return sum(spec.nbytes for spec in (*buffers.scratch.values(), *buffers.copies.values()))

    def __str__(self) -> str:
        if not self.applicable:
            return f"not applicable: {self.reason}"
        lines = []
        for name, plan in (("forward", self), ("backward", self.backward)):
            if plan is not None and not plan.applicable:
                lines.append(f"{name} {plan}")
            elif plan is not None:
                lines.append(f"{name} on {plan.target}, {plan.workspace_bytes:,} bytes of workspace")
                lines += [f"  {launch}" for launch in plan.launches]
        return "\n".join(lines)


def dtype_name(dtype: torch.dtype) -> str:
    """Return "float16" for torch.float16."""
    return str(dtype).removeprefix("torch.")


pytree.register_dataclass(Plan, serialized_type_name="wavenorm.Plan")
