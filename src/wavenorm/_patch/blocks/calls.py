"""The subclass that a block belongs to, whose `forward` runs a capture, makes one, or runs as written."""

import dataclasses
import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling
from torch.nn.parameter import is_lazy

from wavenorm._dispatch import modes
from wavenorm._modules.classes import REASON
from wavenorm._modules.wrappers import set_class
from wavenorm._patch.blocks.captures import MISS, Captures
from wavenorm._patch.blocks.graph import GAINLESS, Fused, Rules
from wavenorm._patch.host_policy import BLOCK_TOO_SMALL, is_small_block
from wavenorm._patch.replaced import original_class, patched_class
from wavenorm._rewrite.graph.decision import DeclinedError
from wavenorm._runtime.torch_private import (
    call_override,
    disable_dynamo,
    has_global_hooks,
    has_stance,
    in_backward,
    saved_tensors_hooks,
)

NOT_CALLED = "it is captured at its first call outside torch.compile"
# The most captures in one cache, and for one kind of call to one block. Each size of 1 may take another.
_MOST_CAPTURES = 8


@dataclasses.dataclass
class _State:
    """What is known of one block. Copies and pickles start without it."""

    # For each kind of call, the caches to try: those of all blocks of its structure, and any of its own.
    caches: dict[tuple[Any, ...], list[Captures]] = dataclasses.field(default_factory=dict)
    own: dict[tuple[Any, ...], Captures] = dataclasses.field(default_factory=dict)
    # The `forward` of each of its modules' classes when those were chosen. Dynamo does not guard them.
    forwards: Sequence[tuple[Any, Any]] = ()
    # The kinds of call whose latest forward pass was not fused, for a reason that may be gone by backward.
    interrupted: set[tuple[Any, ...]] = dataclasses.field(default_factory=set)
    # The graph that the latest forward pass ran.
    latest: Fused | None = None
    # The kinds of call that have nothing to gain, and why. Even a look at the caches would slow those.
    gainless: dict[tuple[Any, ...], str] = dataclasses.field(default_factory=dict)

    def forget_if_outdated(self) -> None:
        """Start again if one of its modules' classes has another `forward`."""
        if any(each.forward is not forward for each, forward in self.forwards):
            self.caches, self.own, self.forwards, self.gainless = {}, {}, (), {}

    @property
    def has_captures(self) -> bool:
        """Whether some pass may have been fused, so that its recomputation must be too."""
        return any(cache.makers for caches in self.caches.values() for cache in caches)


class _Call(NamedTuple):
    """A call of a block, with its class's original `forward`."""

    forward: Any
    block: torch.nn.Module
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


_STATES: weakref.WeakKeyDictionary[torch.nn.Module, _State] = weakref.WeakKeyDictionary()
_SHARED: dict[tuple[Any, ...], Captures] = {}


@functools.cache
def block_class(original: Any, preserve_format: bool) -> Any:
    """Return the class that a class's instances have as blocks."""

    @functools.wraps(original.forward)
    def forward(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # A wrapper or a further subclass may still lead here after `unpatch`.
        if REASON not in self.__dict__:
            return original.forward(self, *args, **kwargs)
        # A block in a block is captured with it. Dynamo cannot look into a class that is allowed in graphs.
        if is_compiling():
            return super(patched, self).forward(*args, **kwargs)
        given = (*args, *kwargs.values())
        if is_small_block(self, given):
            self.__dict__[REASON] = BLOCK_TOO_SMALL
            return original.forward(self, *args, **kwargs)
        state = _STATES.get(self) or _STATES.setdefault(self, _State())
        kind = (self.training, torch.is_grad_enabled(), *map(_kind, given))
        state.forget_if_outdated()
        if kind in state.gainless:
            state.latest, self.__dict__[REASON] = None, state.gainless[kind]
            return original.forward(self, *args, **kwargs)
        return _call(preserve_format, state, kind, _Call(original.forward, self, args, kwargs))

    patched = patched_class(original, forward, (new_block, (original, preserve_format)))
    return patched


def new_block(original: Any, preserve_format: bool) -> torch.nn.Module:
    """Start to unpickle a block. Pickles store this function's path and arguments, so those stay."""
    return original.__new__(block_class(original, preserve_format))


def start_block(block: torch.nn.Module, preserve_format: bool) -> None:
    """Make a module a block that has no captures and no refusals yet."""
    set_class(block, block_class(original_class(block), preserve_format))
    vars(block)[REASON] = NOT_CALLED
    _STATES.pop(block, None)
    _SHARED.clear()


def latest_calls(block: torch.nn.Module) -> tuple[str, ...]:
    """Return what each wavenorm call computed in a block's latest forward pass."""
    return getattr(_STATES.get(block, _State()).latest, "calls", ())


def has_own_captures(block: torch.nn.Module) -> bool:
    """Return whether the captures of other blocks of its structure have been of no use to a block."""
    return bool(_STATES.get(block, _State()).own)


@disable_dynamo
def _call(preserve_format: bool, state: _State, plain_kind: tuple[Any, ...], call: _Call) -> Any:
    forward, block, args, kwargs = call
    recomputing, records = in_backward(), torch.is_grad_enabled()
    # Fused dropout draws other masks than torch's. A pass and its recomputation may differ in what is fused,
    # so neither kind of checkpointing gets it: one runs without gradients, and the other under these hooks.
    rules = Rules(preserve_format, records and not recomputing and saved_tensors_hooks(False) is None)
    kind = (rules, *plain_kind)
    # A recomputation must save the same tensors as its forward pass.
    if recomputing and kind in state.interrupted:
        return forward(block, *args, **kwargs)
    try:
        output, cache = _run(state, rules, kind, call)
        reason, fused, lasting = None, cache.latest, None
    except _RefusedError as refused:
        reason, fused, lasting = str(refused), None, refused.cache
    if reason is not None:
        output = forward(block, *args, **kwargs)
        # Only now is it known that the call itself was not at fault.
        if lasting is not None:
            lasting.refusal = reason
        if lasting is not None and reason in GAINLESS and not state.has_captures:
            state.gainless[plain_kind] = reason
    if not recomputing:
        (state.interrupted.add if reason and lasting is None else state.interrupted.discard)(kind)
        state.latest, block.__dict__[REASON] = fused, reason
    return output


class _RefusedError(Exception):
    """Why a call runs the block's own `forward`. If the reason will last, `cache` should remember it."""

    def __init__(self, reason: str, cache: Captures | None = None) -> None:
        super().__init__(reason)
        self.cache = cache


def _run(state: _State, rules: Rules, kind: tuple[Any, ...], call: _Call) -> tuple[Any, Captures]:
    """Return a captured call's output and its cache, or raise with nothing run."""
    _check_unwatched()
    caches = state.caches.setdefault(kind, [])
    for cache in caches:
        if cache.makers and (output := cache.run(*call)) is not MISS:
            return output, cache
    if caches and caches[-1].refusal is not None:
        raise _RefusedError(caches[-1].refusal, caches[-1])

    state.forwards = _forwards(call.block)
    key = kind, *state.forwards, *_structure(call.block)
    shared = _SHARED.get(key) or _SHARED.setdefault(key, Captures(rules))
    if shared not in caches[-1:]:
        # Another block's captures or refusal may apply.
        caches[:] = [*(cache for cache in caches if cache is not shared), shared]
        return _run(state, rules, kind, call)
    if has_stance():
        raise _RefusedError("torch.compiler.set_stance is in force")
    if sum(cache.makers.count(id(call.block)) for cache in caches) >= _MOST_CAPTURES:
        raise _RefusedError(f"something that it reads has changed {_MOST_CAPTURES} times", shared)
    cache = shared
    if len(shared.makers) >= _MOST_CAPTURES:
        # Its capture serves no other block, as when each indexes a key-value cache by its layer's number.
        if kind not in state.own:
            caches.insert(0, state.own.setdefault(kind, Captures(rules)))
        cache = state.own[kind]
    try:
        return cache.capture(*call), cache
    except DeclinedError as reason:
        raise _RefusedError(str(reason), shared) from None


def _check_unwatched() -> None:
    """Raise if something expects to see the block's own ops or modules."""
    if not modes.direct(()):
        with modes.past_default_device(()):
            if not modes.direct(()):
                raise _RefusedError(
                    modes.DISABLED if modes.disabled() else "a tracer or a mode is watching it"
                )
    # Dynamo guards each module's own hooks, but not these.
    if has_global_hooks():
        raise _RefusedError("every module has hooks")


def _kind(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.device
    return argument if isinstance(argument, bool) else type(argument)


def _forwards(block: torch.nn.Module) -> list[tuple[Any, Any]]:
    """Return each class in a block with its `forward`, unless that is made anew whenever it is read."""
    kinds = {id(type(module)): type(module) for module in block.modules()}.values()
    return [(each, each.forward) for each in kinds if each.forward is each.forward]


def _structure(block: torch.nn.Module) -> tuple[Any, ...]:
    """Describe a block's modules and parameters, or raise if a capture would not call them as they expect."""
    for name, module in block.named_modules():
        called = name and not isinstance(module, torch.nn.ParameterList | torch.nn.ParameterDict)
        if called and (override := call_override(module)) is not None:
            raise _RefusedError(f"its {name} {override}")
    parameters = [*block.parameters()]
    if any(map(is_lazy, parameters)):
        raise _RefusedError("it is lazy")
    # A patched class equals its original.
    kinds = (id(type(module)) for module in block.modules())
    return *kinds, *((each.shape, each.dtype, each.requires_grad) for each in parameters)
