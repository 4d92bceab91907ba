"""What every planner takes and returns: a pass, and its launches and buffers or a refusal."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from wavenorm._core.layout import Metas, TensorMeta
from wavenorm._core.target import Target
from wavenorm._kernels.arguments import TensorRef

# Takes a norm, its inputs, its outputs and a target.
Planner = Callable[[Any, Metas, Metas, Target], "Schedule"]


@dataclasses.dataclass(frozen=True)
class Launch:
    """One kernel launch.

    Attributes:
        kernel: The kernel's name. A profile shows it with the norm, the fusions and the regime appended.
        grid: Programs along each axis.
        num_warps: Waves in a program.
        tile: The (rows, columns) that a program holds at once.
    """

    kernel: str
    grid: tuple[int, ...]
    num_warps: int
    tile: tuple[int, int]
    # The module that defines the kernel. Importing it takes Triton, which planning does not.
    _module: str = dataclasses.field(repr=False)
    # The kernel's arguments by name. Those in capitals are constants, and "tensors" holds `TensorRef`s.
    _arguments: Mapping[str, Any] = dataclasses.field(repr=False, hash=False)
    # Further options for Triton's compiler.
    _options: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False, hash=False)
    # Whether it may start before the previous kernel on its stream ends, whoever launched that.
    _early: bool = dataclasses.field(default=True, repr=False)

    def __str__(self) -> str:
        grid, regime = " x ".join(map(str, self.grid)), getattr(self._arguments.get("TILE"), "regime", None)
        shown = f"{self.kernel}: grid {grid}, {self.num_warps} warps, tile {self.tile[0]} x {self.tile[1]}"
        return shown if regime is None else f"{shown}, {regime.name.replace('_', '-')}"


def with_arguments(launch: Launch, **arguments: Any) -> Launch:
    """Return a launch with some arguments added or replaced."""
    return dataclasses.replace(launch, _arguments={**launch._arguments, **arguments})


def with_refs(launch: Launch, change: Callable[[TensorRef], TensorRef]) -> Launch:
    """Return a launch with a change made to each of its `TensorRef`s."""
    tensors = launch._arguments["tensors"]
    refs = [change(each) if isinstance(each, TensorRef) else each for each in tensors]
    return with_arguments(launch, tensors=getattr(tensors, "_make", tuple)(refs))


def redirected(launch: Launch, old: str, new: str) -> Launch:
    """Return a launch that addresses the tensor `new` wherever it addressed `old`."""
    return with_refs(launch, lambda ref: ref._replace(pointer=new) if ref.pointer == old else ref)


def copy_of(name: str) -> str:
    """Name the temporary that holds a copy of an input."""
    return f"{name}_copy"


@dataclasses.dataclass(frozen=True)
class Buffers:
    """The tensors of a pass, by name."""

    inputs: Metas = dataclasses.field(default_factory=dict)
    outputs: Metas = dataclasses.field(default_factory=dict)
    scratch: Metas = dataclasses.field(default_factory=dict)
    # Inputs that the kernels read from a copy with these strides.
    copies: Metas = dataclasses.field(default_factory=dict)
    # Inputs that the kernels write to.
    updated: tuple[str, ...] = ()
    # Outputs of which the kernels write only a part, and the value that the rest gets.
    filled: Mapping[str, float] = dataclasses.field(default_factory=dict)

    @property
    def temporaries(self) -> dict[str, TensorMeta]:
        """The tensors that make up the workspace."""
        return {**{copy_of(name): meta for name, meta in self.copies.items()}, **self.scratch}

    @property
    def workspace_bytes(self) -> int:
        """The room that those take together."""
        return sum(meta.aligned_nbytes for meta in self.temporaries.values())

    def meta(self, name: str) -> TensorMeta:
        """Describe any of the tensors."""
        return self.outputs.get(name) or self.inputs.get(name) or self.temporaries[name]


@dataclasses.dataclass(frozen=True)
class Pass:
    """A planner and its arguments. It computes the outputs that it is given, whoever allocates them."""

    planner: Planner
    norm: Any
    inputs: Metas
    outputs: Metas

    @property
    def first(self) -> TensorMeta:
        """The input, or in backward the output's gradient."""
        return next(iter(self.inputs.values()))

    def schedule(self, target: Target) -> "Schedule":
        """Plan it for a target."""
        return dataclasses.replace(self.planner(self.norm, self.inputs, self.outputs, target), source=self)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """One pass on a target, or the `reason` why no kernel covers it."""

    target: str
    buffers: Buffers = dataclasses.field(default_factory=Buffers)
    launches: tuple[Launch, ...] = ()
    reason: str | None = None
    source: Pass | None = None
