"""Choices among tilings that were measured on one GPU, and that the planners prefer to their rules."""

from collections.abc import Mapping
from typing import TypeVar

from wavenorm import _store

_T = TypeVar("_T")
_PREFIX = "tile:"


class Tuner:
    """For each kind of problem, the name of a variant of the rules' tiling. Other values mean none."""

    def __init__(self, device_name: str) -> None:
        self.device_name = device_name
        entries = _store.load(device_name).items()
        self.choices = {key.removeprefix(_PREFIX): name for key, name in entries if key.startswith(_PREFIX)}
        # The variants' names for each kind that was planned, while a search is watching.
        self.offered: dict[str, list[str]] | None = None

    def choose(self, kind: str, default: _T, variants: Mapping[str, _T]) -> _T:
        """Return the variant that was measured best, or else the default."""
        if self.offered is not None:
            self.offered[kind] = list(variants)
        name = self.choices.get(kind)
        return variants.get(name, default) if isinstance(name, str) else default

    def keep(self, kind: str, name: str | None) -> None:
        """Make a choice, and store it."""
        self.choices[kind] = name
        _store.save(self.device_name, _PREFIX + kind, name)
