"""The commands that show how a server is doing: status, top and health."""

import argparse
import contextlib
import json
import os
import select
import shutil
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator

from rbserver import values
from rbserver.cli import display
from rbserver.errors import ArgumentError, StorageError, WaitTimeout
from rbserver.table import meters
from rbserver.table.meters import Figures
from rbserver.wire import address as addresses
from rbserver.wire import control, keys
from rbserver.wire.messages import Message

_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"


def _ask(arguments: argparse.Namespace, operation: str) -> Message:
    address, key = addresses.parse(arguments.address), keys.client_key_path(arguments.key)
    return control.ask(address, values.real("--timeout", arguments.timeout, 1e6), key, op=operation)


def _report(before: dict[str, Figures], after: dict[str, Figures]) -> dict[str, Figures]:
    return {name: meters.report(before.get(name, now), now) for name, now in after.items()}


def _interval(arguments: argparse.Namespace) -> float:
    return max(values.real("--interval", arguments.interval, 1e6), 0.05)


def _problems(answer: Message) -> list[str]:
    return [values.printable(str(problem)) for problem in answer.get("problems", ())]


def _lines(before: Message, after: Message, colour: bool) -> list[str]:
    figures = display.lines(_report(before["tables"], after["tables"]), colour)
    about = display.server_lines(after["server"]) if "server" in after else []
    return [*about, *(f"Problem: {problem}" for problem in _problems(after)), *figures]


def health(arguments: argparse.Namespace) -> None:
    answer = _ask(arguments, "describe")
    if problems := _problems(answer):
        raise StorageError(" ".join(["The server answers, but is not healthy.", *problems]))
    print(f"Healthy, with the tables {', '.join(map(repr, answer['tables']))}.")


def status(arguments: argparse.Namespace) -> None:
    interval = _interval(arguments)
    before = _ask(arguments, "status")
    time.sleep(interval)
    after = _ask(arguments, "status")
    if arguments.json:
        tables = _report(before["tables"], after["tables"])
        report = {"version": 1, "tables": tables, "problems": _problems(after)}
        print(json.dumps(report | {"server": after.get("server")}, indent=2))
    else:
        print("\n".join(_lines(before, after, colour=False)))


@contextlib.contextmanager
def _whole_screen() -> Iterator[None]:
    settings = termios.tcgetattr(0)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        tty.setcbreak(0)
        print(_ENTER, end="")
        yield
    finally:
        print(_LEAVE, end="", flush=True)
        termios.tcsetattr(0, termios.TCSAFLUSH, settings)


def _quits_within(seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while select.select([0], [], [], max(deadline - time.monotonic(), 0))[0]:
        if os.read(0, 1) in (b"", b"q", b"Q", b"\x04"):
            return True
    return False


def top(arguments: argparse.Namespace) -> None:
    if not (os.isatty(0) and os.isatty(1)):
        raise ArgumentError("`rbserver top` needs a terminal. Use `rbserver status` instead.")
    interval, colour = _interval(arguments), not os.environ.get("NO_COLOR")
    before = _ask(arguments, "status")
    title = f"rbserver at {values.printable(arguments.address)}    q quits"
    with _whole_screen():
        pause = min(interval, 0.2)
        while not _quits_within(pause):
            try:
                after = _ask(arguments, "status")
                body, before = _lines(before, after, colour), after
            except WaitTimeout:
                body = ["The server does not answer. Still trying."]
            lines, height = [title, "", *body], shutil.get_terminal_size().lines
            if len(lines) > height:
                lines[height - 1 :] = [f"... and {len(lines) - height + 1:,} more lines"]
            print(
                "\x1b[H" + "\n".join(f"\x1b[2K{line}" for line in lines) + "\x1b[J",
                end="",
                flush=True,
            )
            pause = interval
