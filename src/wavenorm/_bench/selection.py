"""The options that pick cases, which `bench`, `inspect` and `tune` share."""

import argparse
import dataclasses
import re

from wavenorm._bench.cases import OPS, Case
from wavenorm._bench.products import PRODUCTS, ProductCase
from wavenorm._bench.suites import SUITES, cases_for
from wavenorm._errors import ArgumentError
from wavenorm._layout import dtype_name
from wavenorm._runtime.dispatch import KERNEL_DTYPES

DTYPES = {dtype_name(dtype): dtype for dtype in KERNEL_DTYPES}


def add_arguments(parser: argparse.ArgumentParser, default: str) -> None:
    """Declare the options. `default` says what is taken without any."""
    described = {name: op.description for name, op in OPS.items()}
    described |= {name: description for name, (_, description) in PRODUCTS.items()}
    ops = "; ".join(f"{name}: {description}" for name, description in described.items())
    suites = "quick, full, a sweep of widths, the norms of two image models, or fused products"
    add = parser.add_argument
    add("--suite", choices=SUITES, help=f"{suites} (default: {default})")
    add("--op", choices=described, metavar="OP", help=f"only this op ({ops})")
    add("--shape", type=_shape, action="append", help="your own input, such as 4096x5120; may be repeated")
    add("--channels-last", action="store_true", help="lay an image's --shape out channels-last")
    add("--dtype", choices=DTYPES, default="bfloat16", help="the dtype of every tensor (default: bfloat16)")


def cases(options: argparse.Namespace, suite: str) -> list[Case | ProductCase]:
    """Return the cases that the options name, or else those of a suite."""
    found: list[Case | ProductCase]
    suite = options.suite or suite
    if options.channels_last and (not options.shape or options.op in PRODUCTS):
        raise ArgumentError("--channels-last needs --shape, and an image op")
    if not options.shape:
        found = cases_for(options.op, suite) if options.op else list(SUITES[suite])
    elif options.op in PRODUCTS:
        found = [ProductCase(options.op, shape) for shape in options.shape]
    else:
        found = [Case(options.op or "rms", shape, options.channels_last) for shape in options.shape]
    return [dataclasses.replace(case, dtype=DTYPES[options.dtype]) for case in found]


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*([x,][1-9]\d*)*", text):
        raise argparse.ArgumentTypeError(
            f"a shape is positive sizes joined by x, such as 4096x5120, not {text!r}"
        )
    return tuple(map(int, re.split("[x,]", text)))
