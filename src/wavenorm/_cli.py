"""The `wavenorm` command."""

import argparse
from collections.abc import Sequence
from typing import Any

from wavenorm._bench import command as bench
from wavenorm._errors import ArgumentError
from wavenorm._tools import check, inspect, tune
from wavenorm._version import __version__

# Each has `SUMMARY`, `add_arguments` and `main`.
_COMMANDS: dict[str, Any] = {"bench": bench, "check": check, "inspect": inspect, "tune": tune}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status. A usage error exits with 2."""
    parser = argparse.ArgumentParser("wavenorm", description="Fused normalization kernels for PyTorch.")
    parser.add_argument("--version", action="version", version=f"wavenorm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        sentence = f"{command.SUMMARY[0].upper()}{command.SUMMARY[1:]}."
        command.add_arguments(
            commands.add_parser(name, help=command.SUMMARY, description=sentence, allow_abbrev=False)
        )
    options = parser.parse_args(argv)
    try:
        return _COMMANDS[options.command].main(options)
    except ArgumentError as error:
        commands.choices[options.command].error(str(error))
    except KeyboardInterrupt:
        return 130
