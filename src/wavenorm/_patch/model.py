"""`patch` and `unpatch`."""

import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from wavenorm._modules.classes import REASON
from wavenorm._modules.fused import FusedModule
from wavenorm._modules.wrappers import set_class
from wavenorm._patch.blocks.calls import start_block
from wavenorm._patch.blocks.find import find_blocks
from wavenorm._patch.bytecode import Scan
from wavenorm._patch.example_inputs import example_calls
from wavenorm._patch.guarded_trace import GuardedTrace
from wavenorm._patch.host_policy import TORCH_NORMS
from wavenorm._patch.replaced import is_torchs_sync, original_class, subclass
from wavenorm._patch.report import PatchReport


def patch(model: torch.nn.Module, *, preserve_format: bool = True, fuse: bool = False) -> PatchReport:
    """Make a model's norm modules run wavenorm's kernels, in place.

    A module is replaced only for calls where a guarded trace shows that it computes the same. Other calls
    run its own `forward`.

    Args:
        model: Any module, on any device.
        preserve_format: Whether BatchNorm, GroupNorm and InstanceNorm keep a channels-last input's
            format. If not, their outputs have the original's strides, as all others do.
        fuse: Whether to also fuse across modules, in each block that holds a norm. Dynamo captures a block
            at its first call, and it still runs eagerly.
    """
    _check_model(model)
    for name, flag in (("preserve_format", preserve_format), ("fuse", fuse)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be a bool, but got {flag!r}")
    order = _children_first(model)
    norms, refused = _patch_norms(model, order, preserve_format)
    blocks = find_blocks(order, norms)
    for block in blocks:
        if fuse:
            start_block(block, preserve_format)
        else:
            _restore(block)
    named = dict(model.named_modules())
    return PatchReport(
        {name: module for name, module in named.items() if module in norms},
        {name: refused[module] for name, module in named.items() if module in refused},
        {name: module for name, module in named.items() if fuse and module in blocks},
    )


def unpatch(model: torch.nn.Module) -> None:
    """Undo `patch`, in place."""
    _check_model(model)
    for module in model.modules():
        _restore(module)


def _restore(module: torch.nn.Module) -> None:
    if (original := original_class(module)) is not type(module):
        set_class(module, original)
    vars(module).pop(REASON, None)


def _patch_norms(
    model: torch.nn.Module, children_first: list[torch.nn.Module], preserve_format: bool
) -> tuple[set[torch.nn.Module], dict[torch.nn.Module, str]]:
    """Return the modules that look like norms, and why some of them were not even tried."""
    like = next((each for each in model.parameters() if each.is_floating_point()), torch.empty(0))
    norms: set[torch.nn.Module] = set()
    refused: dict[torch.nn.Module, str] = {}
    # The modules that are or hold a norm, and those that have or hold a tensor.
    with_norm: set[torch.nn.Module] = set()
    with_tensor: set[torch.nn.Module] = set()
    for module in children_first:
        holds_layer = not with_tensor.isdisjoint(module.children())
        if holds_layer or [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
            with_tensor.add(module)
        # A module that holds a norm is its parent, and not a norm itself.
        if not with_norm.isdisjoint(module.children()):
            with_norm.add(module)
            continue
        if not _may_be_norm(module, holds_layer):
            continue
        if is_torchs_sync(original_class(module)):
            set_class(module, subclass(original_class(module), preserve_format))
            vars(module)[REASON] = None
        elif (reason := _refusal(module, holds_layer)) is not None:
            if not _is_named_norm(module):
                continue
            refused[module] = reason
        else:
            patched = subclass(original_class(module), preserve_format)
            if (trace := _example_trace(module, patched, like)) is None:
                continue
            set_class(module, patched)
            vars(module)[REASON] = trace.reason
        norms.add(module)
        with_norm.add(module)
    return norms, refused


def _children_first(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Return each module once, after all that it holds."""
    order, seen = [], {model}
    path = [(model, model.children())]
    while path:
        if (child := next((each for each in path[-1][1] if each not in seen), None)) is None:
            order.append(path.pop()[0])
        else:
            seen.add(child)
            path.append((child, child.children()))
    return order


def _check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, such as a pipeline's unet, but got {type(model).__name__}"
        )


def _is_named_norm(module: torch.nn.Module) -> bool:
    """A name is no evidence, but it earns a module a place in the report and a trace of its real calls."""
    return any("norm" in kind.__name__.lower() for kind in type(module).__mro__)


def _may_be_norm(module: torch.nn.Module, holds_layer: bool) -> bool:
    if isinstance(module, FusedModule | torch.jit.ScriptModule):
        return False
    home = getattr(original_class(module).forward, "__module__", None) or ""
    if home.startswith("torch.") and home not in TORCH_NORMS:
        return False
    if holds_layer:
        return any(kind.__module__ in TORCH_NORMS for kind in type(module).__mro__)
    return _is_named_norm(module) or Scan(module, original_class(module).forward).reduces


def _refusal(module: torch.nn.Module, holds_layer: bool) -> str | None:
    """Return why no trace could be trusted, for a module that would otherwise be tried."""
    if isinstance(module, torch.nn.SyncBatchNorm):
        return "its own forward depends on the process group"
    if holds_layer:
        return "it holds a module with tensors of its own"
    changes_class = isinstance(module, LazyModuleMixin) and module.cls_to_become is not None
    if changes_class or any(map(is_lazy, (*module.parameters(), *module.buffers()))):
        return "it is lazy; patch the model after its first call"
    return Scan(module, original_class(module).forward).refusal


def _example_trace(module: torch.nn.Module, patched: type, like: torch.Tensor) -> GuardedTrace | None:
    """Return a trace of a likely call, or else the most telling refusal, or None if this is no norm."""
    refusals = []
    for arguments in example_calls(module, like):
        trace, _ = vars(patched)["_wavenorm_traces"].find(module, arguments)
        if trace.reason is None:
            return trace
        refusals.append(trace)
        if not (trace.reduces or trace.raised or _is_named_norm(module)):
            return None
    reducing = [trace for trace in refusals if trace.reduces]
    telling = min(reducing or refusals, key=lambda trace: trace.raised)
    return telling if reducing or _is_named_norm(module) else None
