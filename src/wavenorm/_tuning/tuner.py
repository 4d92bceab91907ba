"""Choices among tilings that were timed on one GPU, and that the planners prefer to their rules."""

from collections.abc import Mapping
from typing import Any, TypeVar

from wavenorm._tuning import store

_T = TypeVar("_T")
_PREFIX = "tile:"


class Tuner:
    """For each kind of problem, the name of a variant of the rules' tiling.

    A name holds the values that it sets, so a stored one sets the same when the rules change.
    """

    def __init__(self, device_name: str) -> None:
        self.device_name = device_name
        self.choices: dict[str, str | None] = {}
        # The cases that each choice was timed on, as the search described them.
        self.cases: dict[str, list[Any]] = {}
        for key, entry in store.load(device_name).items():
            match entry:
                case {"variant": None | str() as name, "cases": list(cases)} if key.startswith(_PREFIX):
                    kind = key.removeprefix(_PREFIX)
                    self.choices[kind], self.cases[kind] = name, cases
        # The variants' names for each kind that was planned, while a search is watching.
        self.offered: dict[str, list[str]] | None = None

    def choose(self, kind: str, default: _T, variants: Mapping[str, _T], untried: Mapping[str, _T]) -> _T:
        """Return the variant that was fastest, or else the default.

        No search tries the `untried` ones, but one that began from an earlier release's default may have.
        """
        if self.offered is not None:
            self.offered[kind] = list(variants)
        return {**untried, **variants}.get(self.choices.get(kind) or "", default)

    def keep(self, kind: str, name: str | None, cases: list[Any]) -> None:
        """Make a choice and store it, or raise OSError."""
        self.choices[kind], self.cases[kind] = name, cases
        store.write(self.device_name, {_PREFIX + kind: {"variant": name, "cases": cases}})
