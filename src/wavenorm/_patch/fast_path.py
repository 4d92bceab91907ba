"""Repeated calls, which go from a patched module to its launches with one lookup.

Finding a trace and finding a plan each describe the same tensors. Where the host sets the pace, doing that
once nearly halves a norm's time.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg

from wavenorm._core.layout import signatures
from wavenorm._dispatch import modes
from wavenorm._dispatch.call import Run, prepare, trained_among
from wavenorm._dispatch.known import Known
from wavenorm._functions import bind
from wavenorm._patch.global_guards import GlobalGuards
from wavenorm._patch.guarded_trace import GuardedTrace
from wavenorm._patch.guards import TENSORS, as_meta, autocast_state, reader
from wavenorm._runtime.cache import CACHE_SIZE
from wavenorm._runtime.torch_private import any_autocast


class _Entry(NamedTuple):
    """A call that is ready to run. Numbers are positions among its tensors."""

    # None if the call has no fast path.
    run: Run | None
    operands: Sequence[tuple[str, int]]
    # The tensors that go up by one first, as BatchNorm's count of batches does.
    counters: Sequence[int]
    globals: GlobalGuards | None


class _Table:
    """The entries of the traces that read the same attributes."""

    def __init__(self, tensors: Sequence[str], others: Sequence[str]) -> None:
        self.read, self.others = reader((*others, *tensors)), len(others)
        self.entries: dict[tuple[Any, ...], Known[_Entry]] = {}


class FastPath:
    """The fast path for one class. It serves calls on positional tensors."""

    def __init__(self, original: Any) -> None:
        self._original = original
        self._tables: dict[tuple[Any, ...], _Table] = {}

    def run(self, module: torch.nn.Module, args: tuple[Any, ...]) -> Any:
        """Return the output of a call that `learn` has seen the like of, or None."""
        for table in self._tables.values():
            _, tensors, entry = self._describe(table, module, args)
            if entry is None or entry.run is None:
                continue
            _, operands, counters, globals = entry
            if globals is None or (globals.is_unchanged() and not globals.sees_aliasing(tensors)):
                for index in counters:
                    tensors[index].add_(1)
                return entry.run({name: tensors[index] for name, index in operands})
        return None

    def learn(self, trace: GuardedTrace, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        """Remember a call that a trace holds for."""
        guards = trace.guards
        if trace.graph is None or not trace.is_one_call or not all(type(each) in TENSORS for each in args):
            return
        paths = tuple(path for path, guard in guards.attributes.items() if as_meta(guard))
        others = (*(path for path in guards.attributes if path not in paths), *guards.methods)
        if (paths, others) not in self._tables:
            # Another thread may be going through the tables.
            self._tables = {**self._tables, (paths, others): _Table(paths, others)}
        table = self._tables[paths, others]
        key, tensors, entry = self._describe(table, module, args)
        if not key or (entry is not None and (entry.run is None or entry.globals is guards.globals)):
            return
        if len(table.entries) >= CACHE_SIZE:
            table.entries.clear()
        entry = _entry(trace.graph, tensors, len(paths), guards.globals)
        table.entries.setdefault(key, Known()).add(tensors, entry)

    def _describe(
        self, table: _Table, module: torch.nn.Module, args: tuple[Any, ...]
    ) -> tuple[tuple[Any, ...], tuple[Any, ...], _Entry | None]:
        """Return all but the tensors that a trace depends on, those tensors, and any entry. Or nothing."""
        try:
            values = table.read(module) + args
            tensors = values[table.others :]
            if modes.direct(tensors):
                # A patched class hashes slowly. Each class that has a trace is kept alive, so its id will do.
                key = (
                    id(type(module)), self._original.forward, torch.get_default_dtype(),
                    any_autocast() and autocast_state(), torch.is_grad_enabled(), len(args), args[0].shape,
                    (others := values[: table.others]), *map(type, others),
                )  # fmt: skip
                known = table.entries.get(key)
                return key, tensors, None if known is None else known.find(tensors)
        except (AttributeError, IndexError, TypeError, RuntimeError):
            # An attribute is gone or is of another kind, or a tensor has no strides.
            pass
        return (), (), None


def _entry(graph: Graph, tensors: Sequence[Any], own: int, globals: GlobalGuards | None) -> _Entry:
    """Return the entry of a rewritten trace that is one call.

    The first `own` tensors are the module's, which the graph takes after the arguments.
    """
    *counting, call, _ = (node for node in graph.nodes if node.op != "placeholder")
    # Two inputs may be one tensor in this call and not in the next, so each gets an alias of its own.
    aliases = [tensor.detach() for tensor in tensors]
    inputs: list[Node] = [node for node in graph.nodes if node.op == "placeholder" and node.meta]
    given = dict(zip(inputs, aliases[own:] + aliases[:own], strict=True)).__getitem__
    assert callable(call.target)
    family, bound, norm = bind(call.target, *map_arg((call.args, call.kwargs), given))
    positions = {id(alias): index for index, alias in enumerate(aliases)}
    if not all(id(tensor) in positions for tensor in bound.values()):
        # The call reshapes a tensor.
        return _Entry(None, (), (), globals)
    operands = [(name, positions[id(tensor)]) for name, tensor in bound.items()]
    trained = trained_among({name: tensors[index] for name, index in operands})
    run = prepare(family, norm, trained, signatures(bound.items()))
    counters = [positions[id(given(node.all_input_nodes[0]))] for node in counting]
    return _Entry(run, operands, counters, globals)
