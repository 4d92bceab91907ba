"""Elementwise work as data: a closed table of operations, and formulas over it.

A formula holds only numbers and names from the table, so nothing of a user's graph reaches generated source.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from wavenorm._core.activations import ACTIVATIONS


class Operation(NamedTuple):
    """One operation on float32 values, as Triton source and in PyTorch."""

    source: str
    function: Callable[..., torch.Tensor]


OPERATIONS = {
    "add": Operation("{} + {}", torch.add),
    "sub": Operation("{} - {}", torch.sub),
    "mul": Operation("{} * {}", torch.mul),
    "div": Operation("{} / {}", torch.div),
    "maximum": Operation("tl.maximum({}, {}, tl.PropagateNan.ALL)", torch.maximum),
    "minimum": Operation("tl.minimum({}, {}, tl.PropagateNan.ALL)", torch.minimum),
    "neg": Operation("{} * -1.0", torch.neg),
    "abs": Operation("tl.abs({})", torch.abs),
    "exp": Operation("tl.exp({})", torch.exp),
    "sqrt": Operation("tl.sqrt_rn({})", torch.sqrt),
    "rsqrt": Operation("tl.rsqrt({})", torch.rsqrt),
    "reciprocal": Operation("1 / {}", torch.reciprocal),
    "tanh": Operation("tanh({})", torch.tanh),
    **{name: Operation(f"activate({{}}, {name!r})", function) for name, function in ACTIVATIONS.items()},
}


class Step(NamedTuple):
    """An operation on earlier steps, which go by their positions, or one of three other things.

    "input" is the formula's input at `number`, and "number" is a constant. "join" is its first argument
    where the index along a concatenated axis is below `number`, and elsewhere its second.
    """

    op: str
    arguments: tuple[int, ...] = ()
    number: float = 0


class Formula(NamedTuple):
    """Steps in order, and the positions of those that are results."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]

    @property
    def computes(self) -> bool:
        """Whether it does more than hand its inputs on."""
        return any(step.op != "input" for step in self.steps)


IDENTITY = Formula((Step("input"),), (0,))
SCALED = Formula((Step("input"), Step("input", number=1), Step("mul", (0, 1))), (2,))


def evaluate(formula: Formula, inputs: Sequence[torch.Tensor], index: torch.Tensor) -> list[torch.Tensor]:
    """Compute a formula in PyTorch, in float32 or wider. A result that is an input stays as it is."""
    values: list[Any] = []
    for op, arguments, number in formula.steps:
        given = [values[each] if values[each].itemsize == 8 else values[each].float() for each in arguments]
        if op == "input":
            values.append(inputs[int(number)])
        elif op == "number":
            values.append(index.new_full((), number, dtype=torch.float32))
        elif op == "join":
            values.append(torch.where(index < number, *given))
        else:
            values.append(OPERATIONS[op].function(*given))
    return [values[each] for each in formula.results]


def source(formula: Formula) -> str:
    """Return the same as the source of a device function, `formula(inputs, index)`."""
    lines = ["def formula(inputs, index):"]
    for position, (op, arguments, number) in enumerate(formula.steps):
        given = [f"v{each:d}.to(tl.float32)" for each in arguments]
        if not math.isfinite(number):
            raise ValueError(f"a formula's numbers must be finite, but one is {number}")
        if op == "input":
            value = f"inputs[{int(number)}]"
        elif op == "number":
            value = f"tl.full((), {float(number)!r}, tl.float32)"
        elif op == "join":
            value = "tl.where(index < {}, {}, {})".format(int(number), *given)
        else:
            value = OPERATIONS[op].source.format(*given)
        lines.append(f"    v{position} = {value}")
    results = "".join(f"v{each:d}, " for each in formula.results)
    return "\n".join([*lines, f"    return ({results})", ""])
