"""The `tune` command: try variants of each tiling on this GPU, and store those that win."""

import argparse
import collections
from collections.abc import Sequence

import torch

from wavenorm import _store
from wavenorm._bench import console, run, selection, timing
from wavenorm._bench.cases import Case
from wavenorm._bench.contenders import CONTENDERS
from wavenorm._errors import ArgumentError
from wavenorm._routing.caches import forget_plans
from wavenorm._target import device_target
from wavenorm._tuning import Tuner

SUMMARY = "search tilings on this GPU, and store the faster ones for the planner"
# A variant must win by this much twice, and lose by no more than the timing's noise anywhere.
_GAIN, _NOISE = 0.97, 1.005


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    selection.add_arguments(parser, "full")


def main(options: argparse.Namespace) -> int:
    """Run the command. Return 1 if the built-in tiling gave a wrong answer, and otherwise 0."""
    cases = [case for case in selection.cases(options, "full") if isinstance(case, Case)]
    device = console.device()
    if (tuner := device_target(device).tuner) is None:
        raise ArgumentError("tuning needs a GPU, with TRITON_INTERPRET unset")
    kinds, wrong = _survey(cases, tuner, device)
    if not kinds and not wrong:
        raise ArgumentError("none of these cases has a tiling to search: products and quantizing have none")
    rows = [("case", "pass", "variant", "before, µs", "after, µs")]
    for number, (kind, (names, users)) in enumerate(kinds.items(), 1):
        console.announce(f"[{number}/{len(kinds)}] {users[0]}, {_pass_name(kind)}")
        name, before, after = search(kind, names, users, tuner, device)
        # Each result is stored as it is found, so an interrupted search loses only its last.
        tuner.keep(kind, name)
        rows += [
            (str(case), _pass_name(kind), name or "built-in", f"{old:.1f}", f"{new:.1f}")
            for case, old, new in zip(users, before, after, strict=True)
        ]
    forget_plans()
    console.announce("")
    print(
        console.table(rows), *wrong, f"\nThe results are in {_store.path_for(tuner.device_name)}.", sep="\n"
    )
    return int(bool(wrong))


def search(
    kind: str, names: Sequence[str], users: Sequence[Case], tuner: Tuner, device: torch.device
) -> tuple[str | None, list[float], list[float]]:
    """Return the best variant or None, and each case's time with the built-in tiling and with that."""
    from triton.errors import TritonError

    def times(name: str | None) -> list[float]:
        tuner.choices[kind] = name
        forget_plans()
        wavenorm = CONTENDERS["wavenorm"]
        backward = _pass_name(kind) == "backward"
        return [timing.device_us(way, case, device)[backward] for case in users if (way := wavenorm(case))]

    def wins(new: Sequence[float], old: Sequence[float]) -> bool:
        ratios = [ours / theirs for ours, theirs in zip(new, old, strict=True)]
        return min(ratios) < _GAIN and max(ratios) < _NOISE

    built_in, found = times(None), {}
    for name in names:
        try:
            taken = times(name)
            if wins(taken, built_in) and not any(run.check(case, device).faults for case in users):
                found[name] = taken
        except TritonError:
            # It needs more registers or shared memory than this GPU has.
            continue
    best = min(found, key=lambda name: sum(found[name]), default=None)
    if best is not None and wins(after := times(best), before := times(None)):
        return best, before, after
    return None, built_in, built_in


def _survey(
    cases: Sequence[Case], tuner: Tuner, device: torch.device
) -> tuple[dict[str, tuple[list[str], list[Case]]], list[str]]:
    """Return each kind of problem's variants and the cases that have it, and any wrong answers."""
    kinds: dict[str, tuple[list[str], list[Case]]] = collections.defaultdict(lambda: ([], []))
    wrong = []
    for number, case in enumerate(cases, 1):
        console.announce(f"[{number}/{len(cases)}] {case}")
        forget_plans()
        offered = tuner.offered = {}
        faults = run.check(case, device).faults
        tuner.offered = None
        wrong += [f"{case} is not tuned, since {fault}" for fault in faults]
        for kind, names in () if faults else offered.items():
            kinds[kind][0].extend(name for name in names if name not in kinds[kind][0])
            kinds[kind][1].append(case)
    return kinds, wrong


def _pass_name(kind: str) -> str:
    return kind.split(", ")[1]
