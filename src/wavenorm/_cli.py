"""The `wavenorm` command."""

import argparse
from collections.abc import Sequence

from wavenorm import __version__
from wavenorm._bench import command as bench
from wavenorm._errors import ArgumentError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status. A usage error exits with 2."""
    parser = argparse.ArgumentParser("wavenorm", description="Fused normalization kernels for PyTorch.")
    parser.add_argument("--version", action="version", version=f"wavenorm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "check each case against float64, then time it beside a copy and the installed peers"
    subparser = commands.add_parser(
        "bench", help=summary, description=f"{summary.capitalize()}.", allow_abbrev=False
    )
    bench.add_arguments(subparser)
    options = parser.parse_args(argv)
    try:
        return bench.main(options)
    except ArgumentError as error:
        subparser.error(str(error))
    except KeyboardInterrupt:
        return 130
