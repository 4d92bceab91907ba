"""What every planner returns: buffers and launches, or a refusal."""

import dataclasses
import functools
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

    @property
    def temporaries(self) -> dict[str, Spec]:
        """The tensors that make up the workspace."""
        return {**self.copies, **self.scratch}

    def spec(self, name: str) -> Spec:
        """Describe a tensor as the kernels see it."""
        return {**self.inputs, **self.copies, **self.outputs, **self.scratch}[name]


@dataclasses.dataclass(frozen=True)
class Resources:
    """What one compiled kernel uses.

    Attributes:
        kernel: The kernel's name.
        registers: Vector registers for each thread.
        spills: Bytes of each thread's values that did not fit in those.
        shared_bytes: Shared memory for each program.
        occupancy: The waves that one SIMD, or one scheduler, can hold.
        load_bytes: The widest load from global memory.
        matrix: The kind of matrix instruction, or an empty string.
    """

    kernel: str
    registers: int
    spills: int
    shared_bytes: int
    occupancy: int
    load_bytes: int
    matrix: str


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
        return sum(spec.aligned_nbytes for spec in self._buffers.temporaries.values())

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
        from wavenorm._runtime import offline

        return offline.compile_plan(self)

    def execute(self, tensors: Mapping[str, torch.Tensor], workspace: torch.Tensor | None = None) -> None:
        """Run the launches, with no allocation and no autograd.

        Args:
            tensors: A tensor for each of `inputs` and `outputs`, laid out as those are.
            workspace: At least `workspace_bytes` of uint8, if that is not 0.
        """
        from wavenorm._runtime import into

        into.execute(self, tensors, workspace)

    @functools.cached_property
    def _executables(self) -> dict[torch.device, Any]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_executables"}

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


def _as_meta(specs: Mapping[str, Spec]) -> dict[str, torch.Tensor]:
    return {name: spec._replace(device=torch.device("meta")).empty() for name, spec in specs.items()}


def dtype_name(dtype: torch.dtype) -> str:
    """Return "float16" for torch.float16."""
    return str(dtype).removeprefix("torch.")


pytree.register_dataclass(Plan, serialized_type_name="wavenorm.Plan")
pytree.register_dataclass(Resources, serialized_type_name="wavenorm.Resources")
