"""Asking before rows are destroyed."""

import argparse
import contextlib
import os

from rbserver.errors import ArgumentError


def require_consent(arguments: argparse.Namespace, rows: int, whose: str) -> None:
    if not rows:
        return
    loss = f"{rows:,} row{'s' * (rows != 1)} {whose}"
    if arguments.yes:
        print(f"Deleting {loss}.")
        return
    if not os.isatty(0):
        raise ArgumentError(f"This would delete {loss}. To do so, add --yes.")
    with contextlib.suppress(EOFError):
        if input(f"Delete {loss}? [y/N] ").strip().lower() in ("y", "yes"):
            return
    raise ArgumentError("Nothing was deleted.")


def ask_on_a_terminal(arguments: argparse.Namespace, rows: int) -> None:
    """For commands that replace rows, which scripts have always run without --yes."""
    if os.isatty(0):
        require_consent(arguments, rows, "that the table holds")
