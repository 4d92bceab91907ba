"""One quantizing call as values: a row norm's, followed by those for quantizing."""

from collections import namedtuple
from typing import Any

from wavenorm._quant.formats import Format
from wavenorm._rows import checks, norm

OWN_INPUTS = ("smooth_scale", "static_scale", "expert_ids")
# The results, for each of which the caller may hand over a buffer. Codes and e8m0 scales are bytes.
RESULTS = ("data", "scale", "sum", "output")

Inputs: Any = namedtuple("Inputs", norm.Inputs._fields + OWN_INPUTS + RESULTS, defaults=[None] * len(RESULTS))  # type: ignore[misc]
Options: Any = namedtuple("Options", checks.Options._fields + Format._fields)  # type: ignore[misc]
QuantNorm: Any = namedtuple("QuantNorm", norm.RowNorm._fields + Format._fields)  # type: ignore[misc]


def row_inputs(inputs: tuple[Any, ...]) -> norm.Inputs[Any]:
    """Return the norm's share of the inputs."""
    return norm.Inputs(*inputs[: len(norm.Inputs._fields)])


def halves(both: tuple[Any, ...]) -> tuple[norm.RowNorm, Format]:
    """Return the two halves of a `QuantNorm`."""
    count = len(norm.RowNorm._fields)
    return norm.RowNorm(*both[:count]), Format(*both[count:])
