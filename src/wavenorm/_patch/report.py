"""What `patch` has made of a model."""

import collections
import dataclasses

import torch

from wavenorm._modules.classes import REASON
from wavenorm._modules.wrappers import calls_class
from wavenorm._patch.blocks.calls import NOT_CALLED, has_own_captures, latest_calls
from wavenorm._rewrite.summary import grouped, wrapped
from wavenorm._runtime.torch_private import pytree

_OWN_CAPTURES = (
    "Each layer needed captures of its own, which slows the first calls. "
    "A key-value cache is the usual cause: train without one."
)


@dataclasses.dataclass(frozen=True, repr=False)
class PatchReport:
    """The model's norms and blocks. It stays live: each counts by its latest call."""

    _modules: dict[str, torch.nn.Module]
    _refused: dict[str, str]
    _blocks: dict[str, torch.nn.Module] = dataclasses.field(default_factory=dict)

    @property
    def patched(self) -> list[str]:
        """The names of the modules that run wavenorm's kernels."""
        return [name for name, reason in self._reasons(self._modules).items() if reason is None]

    @property
    def skipped(self) -> dict[str, str]:
        """The modules that look like norms but run their own `forward`, and why."""
        return {name: reason for name, reason in self._reasons(self._modules).items() if reason is not None}

    @property
    def fused(self) -> dict[str, tuple[str, ...]]:
        """The blocks that run fused, and what each of their wavenorm calls computes."""
        names = (name for name, reason in self._outermost().items() if reason is None)
        return {name: latest_calls(self._blocks[name]) for name in names}

    @property
    def unfused(self) -> dict[str, str]:
        """The blocks that run their own `forward`, with patched norms, and why."""
        return {name: reason for name, reason in self._outermost().items() if reason is not None}

    def _reasons(self, modules: dict[str, torch.nn.Module]) -> dict[str, str | None]:
        return {name: self._refused.get(name) or _reason(module) for name, module in modules.items()}

    def _outermost(self) -> dict[str, str | None]:
        """Leave out the blocks that run as a part of another."""
        reasons = self._reasons(self._blocks)
        inner: set[torch.nn.Module] = set()
        for name, block in self._blocks.items():
            parts = [*block.modules()][1:]
            if reasons[name] is None:
                inner.update(parts)
            elif reasons[name] == NOT_CALLED:
                inner.update(each for each in parts if _reason(each) == NOT_CALLED)
        return {name: reason for name, reason in reasons.items() if self._blocks[name] not in inner}

    def __repr__(self) -> str:
        skipped, fused, unfused = self.skipped, self.fused, self.unfused
        lines = [f"{len(self.patched)} norms patched, {len(skipped)} skipped", *grouped(skipped.items())]
        if fused:
            calls = ((name, _counted(each)) for name, each in fused.items())
            lines += [f"{_blocks(len(fused))} fused", *grouped(calls)]
        if unfused:
            lines += [f"{_blocks(len(unfused))} not fused", *grouped(unfused.items())]
        if any(map(has_own_captures, self._blocks.values())):
            lines.append(wrapped(_OWN_CAPTURES))
        return "\n".join(lines)


def _reason(module: torch.nn.Module) -> str | None:
    if REASON not in vars(module):
        return "it was unpatched"
    return vars(module)[REASON] if calls_class(module) else "something has replaced its forward"


def _counted(calls: tuple[str, ...]) -> str:
    return ", ".join(
        what if count == 1 else f"{what} ({count})" for what, count in collections.Counter(calls).items()
    )


pytree.register_dataclass(PatchReport, serialized_type_name="wavenorm.PatchReport")


def _blocks(count: int) -> str:
    return "1 block" if count == 1 else f"{count} blocks"
