"""The `bench` command: its options, its progress and its files."""

import argparse
import dataclasses
import functools
import importlib.util
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

import torch

from wavenorm._bench import contenders, report, run, steps
from wavenorm._bench.cases import OPS, Case
from wavenorm._bench.models import WORKLOADS
from wavenorm._bench.products import PRODUCTS, ProductCase
from wavenorm._bench.suites import SUITES, cases_for
from wavenorm._errors import ArgumentError
from wavenorm._plan import dtype_name
from wavenorm._runtime.dispatch import KERNEL_DTYPES
from wavenorm._runtime.kernels import has_triton, interpreting

_DTYPES = {dtype_name(dtype): dtype for dtype in KERNEL_DTYPES}
# The interpreter takes about a second for this many values.
_INTERPRETED_ELEMENTS = 2**16
_PLOT_FORMATS = (".png", ".svg", ".pdf")
# The results, the text to print, and their fields in the JSON document.
_Outcome = tuple[list[Any], list[str], dict[str, Any]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    described = {name: op.description for name, op in OPS.items()}
    described |= {name: description for name, (_, description) in PRODUCTS.items()}
    ops = "; ".join(f"{name}: {description}" for name, description in described.items())
    add = parser.add_argument
    add(
        "--suite",
        choices=SUITES,
        default="quick",
        help="quick (the default), full, a sweep of widths, the norms of two image models, or fused products",
    )
    add("--op", choices=described, metavar="OP", help=f"measure only this op ({ops})")
    models = "; ".join(f"{name}: {each.description}" for name, each in WORKLOADS.items())
    add(
        "--model",
        choices=(*WORKLOADS, "all"),
        action="append",
        metavar="MODEL",
        help=f"time a whole model with patch and the backend; may be repeated ({models}; all)",
    )
    add("--shape", type=_shape, action="append", help="your own input, such as 4096x5120; may be repeated")
    add("--channels-last", action="store_true", help="lay an image's --shape out channels-last")
    add("--dtype", choices=_DTYPES, default="bfloat16", help="the dtype of every tensor (default: bfloat16)")
    add(
        "--peers",
        choices=contenders.PEERS,
        nargs="*",
        help="compare with these, not with all that are installed",
    )
    add("--json", type=Path, metavar="FILE", help="write the results to this file")
    add("--plot", type=Path, metavar="FILE", help="draw the results in this .png, .svg or .pdf file")


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*([x,][1-9]\d*)*", text):
        raise argparse.ArgumentTypeError(
            f"a shape is positive sizes joined by x, such as 4096x5120, not {text!r}"
        )
    return tuple(map(int, re.split("[x,]", text)))


def _cases(options: argparse.Namespace) -> list[Case | ProductCase]:
    cases: list[Case | ProductCase]
    if options.shape and options.op in PRODUCTS:
        if options.channels_last:
            raise ArgumentError(f"only image ops can be channels-last, and {options.op} is not one")
        cases = [ProductCase(options.op, shape) for shape in options.shape]
    elif options.shape:
        cases = [Case(options.op or "rms", shape, options.channels_last) for shape in options.shape]
    elif options.channels_last:
        raise ArgumentError("--channels-last needs --shape")
    else:
        cases = cases_for(options.op, options.suite) if options.op else list(SUITES[options.suite])
    return [dataclasses.replace(case, dtype=_DTYPES[options.dtype]) for case in cases]


def _models(options: argparse.Namespace) -> list[str]:
    """Return the models to run. "all" means those whose packages are installed."""
    if options.op or options.shape or options.peers is not None or options.suite != "quick":
        raise ArgumentError("--model takes none of --suite, --op, --shape and --peers")
    present = [name for name, each in WORKLOADS.items() if importlib.util.find_spec(each.package)]
    names = (present or list(WORKLOADS)) if "all" in options.model else list(dict.fromkeys(options.model))
    for name in names:
        if name not in present:
            raise ArgumentError(f"--model {name} needs {WORKLOADS[name].package}, which is not installed")
    return names


def _check_setup(options: argparse.Namespace) -> None:
    if not has_triton():
        raise ArgumentError("Triton is not installed. Beside a CPU build of torch, run: pip install triton")
    for peer in options.peers or ():
        if not contenders.installed(peer):
            raise ArgumentError(f"--peers names {peer}, which is not installed")
    for flag, path in (("--json", options.json), ("--plot", options.plot)):
        if path is not None and (
            path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK)
        ):
            raise ArgumentError(
                f"{flag} must name a file in a folder that exists and is writable, but got {path}"
            )
    if options.plot is not None:
        if options.plot.suffix.lower() not in _PLOT_FORMATS:
            raise ArgumentError(
                f"--plot must end in one of {', '.join(_PLOT_FORMATS)}, but got {options.plot}"
            )
        if importlib.util.find_spec("matplotlib") is None:
            raise ArgumentError("--plot needs matplotlib. Run: pip install matplotlib")


def _announce(case: str, step: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{case}: {step}" if case else "\r\x1b[K", end="", file=sys.stderr, flush=True)
    elif step == "check":
        print(case, file=sys.stderr, flush=True)


def main(options: argparse.Namespace) -> int:
    """Run the command. Return 1 if wavenorm gave a wrong answer, and otherwise 0."""
    cases = _cases(options)
    models = _models(options) if options.model else []
    _check_setup(options)
    timed = torch.cuda.is_available() and not interpreting()
    if not timed:
        os.environ["TRITON_INTERPRET"] = "1"
    device = torch.device("cuda" if timed else "cpu")
    environment = run.environment(device)
    print(
        ", ".join(value if name == "device" else f"{name} {value}" for name, value in environment.items()),
        flush=True,
    )

    torch.manual_seed(0)
    results, sections, fields = (
        _run_models(models, options, device) if models else _run_cases(cases, options, device)
    )
    _announce("", "")
    if not timed:
        sections.append(
            "Nothing was timed or plotted: without a GPU, the kernels ran on small shapes in the interpreter."
        )
    for section in filter(None, sections):
        print(f"\n{section}")
    if options.json is not None:
        document = {
            "version": 1,
            "environment": environment,
            "timed": timed,
            "cases": [],
            "host": {},
            **fields,
        }
        options.json.write_text(json.dumps(document, indent=2) + "\n")
    if options.plot is not None and timed:
        draw = report.plot_models if models else report.plot
        draw(results, f"{environment['device']}, {options.dtype}", options.plot)
    return int(any(result.faults for result in results))


def _run_cases(
    cases: list[Case | ProductCase], options: argparse.Namespace, device: torch.device
) -> _Outcome:
    timed = device.type == "cuda"
    peers = list(filter(contenders.installed, contenders.PEERS)) if options.peers is None else options.peers
    results = []
    for number, case in enumerate(
        cases if timed else [each.shrunk(_INTERPRETED_ELEMENTS) for each in cases], 1
    ):
        announce = functools.partial(_announce, f"[{number}/{len(cases)}] {case}")
        announce("check")
        result = run.check(case, device)
        if timed and not result.faults:
            run.add_times(result, case, peers, device, announce)
        results.append(result)
    host = run.host_times(device) if timed and not (options.op or options.shape) else {}
    sections = [
        report.times(results) if timed else report.checks(results),
        report.host(host) if host else "",
        "\n".join(report.problems(results)),
    ]
    return results, sections, {"cases": list(map(dataclasses.asdict, results)), "host": host}


def _run_models(names: list[str], options: argparse.Namespace, device: torch.device) -> _Outcome:
    results = []
    for number, name in enumerate(names, 1):
        announce = functools.partial(_announce, f"[{number}/{len(names)}] {name}")
        announce("check")
        results.append(steps.measure(name, device, _DTYPES[options.dtype], announce))
    return results, [report.models(results)], {"models": list(map(dataclasses.asdict, results))}
