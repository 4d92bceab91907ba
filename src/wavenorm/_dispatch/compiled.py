"""What Inductor's generated Python calls in the operator's place, so that no dispatcher lies in between.

Inductor's cache keeps that code between releases, so the public functions' paths and arguments must stay.
"""

import functools
from collections.abc import Callable

import torch

from wavenorm._core.layout import VECTOR_BYTES, signatures
from wavenorm._dispatch import modes, traced
from wavenorm._dispatch.spec import read
from wavenorm._runtime.cache import plan_cache
from wavenorm._runtime.launch import Executable

Call = Callable[[list[torch.Tensor]], list[torch.Tensor]]


def call_site(text: str, static: bool) -> Call:
    """Return one call of the operator. If it is `static`, its tensors' shapes and strides never change."""
    inputs = read(text).inputs

    def run(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        # Inductor guards all else that a plan depends on.
        plans, offsets = _plans(run), tuple([each.data_ptr() % VECTOR_BYTES for each in tensors])
        named = dict(zip(inputs, tensors))  # noqa: B905
        if offsets not in plans:
            plans[offsets] = traced.prepare(text, *signatures(named.items()))
        executable, outputs = plans[offsets]
        if type(executable) is not Executable or modes.is_disabled():
            return traced.run(tensors, text)
        return traced.padded([*map(executable.run(named).__getitem__, outputs)])

    return run if static else functools.partial(traced.run, text=text)


def call_site_into(text: str, _static: bool) -> Callable[[list[torch.Tensor], list[torch.Tensor]], None]:
    """Return one call of the operator that takes buffers, which it checks for overlap each time."""
    return functools.partial(traced.run_into, text=text)


@plan_cache
def _plans(_site: Call) -> dict[tuple[int, ...], tuple[Executable | str, tuple[str, ...]]]:
    """Return a call site's plans by its tensors' alignments. They are dropped with all other plans."""
    return {}
