"""The `rbserver` command's arguments, output and exit status."""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from typing import Any

from rbserver.errors import ArgumentError, ReplayError
from rbserver.service import config as configs
from rbserver.service.server import Ports, serve
from rbserver.table.settings import Settings
from rbserver.values import as_path, show, suggest
from rbserver.wire import keys

_TABLE_FLAGS = {
    "capacity": ("N", "rows that the table holds: 1000000, 1e6 or 1M"),
    "kind": ("KIND", "replay (the default) or queue"),
    "keep": ("RULE", "which rows a full table keeps, if not the newest: best:KEY or reservoir"),
    "on_full": ("WHAT", "what a full queue does: wait (the default) or drop_oldest"),
    "min_size": ("N", "rows needed before sampling starts"),
    "samples_per_insert": ("R", "hold back whichever side runs ahead of this ratio"),
    "tolerance": ("N", "samples by which either side may run ahead"),
    "alpha": ("A", "keep priorities, with this exponent"),
    "eps": ("E", "added to each priority (default 1e-8)"),
}
_SERVER_FLAGS = {
    "listen": ("tcp://HOST:PORT", "also serve other machines; needs --keys or --insecure"),
    "keys": ("DIR", "the folder that `rbserver keygen` made"),
    "insecure": (None, "let anybody who can reach the port in, unencrypted"),
    "rights": ("LIST", "what they may do besides writing and reading: clear,load,finish"),
    "max_message": ("BYTES", "the most that one call over TCP may move (default 1 GiB)"),
    "metrics": ("[HOST:]PORT", "serve Prometheus metrics, on 127.0.0.1 unless a host is given"),
    "exit_when_finished": (None, "stop once a table is finished and every client has left"),
    "recover": (None, "keep tables that were open when the machine went down"),
}
_ADDRESS_HELP = "a server's name, ./directory or tcp://HOST:PORT"
_KEY_HELP = f"a client's key, for TCP (default: ${keys.VARIABLE})"
_NOT_FLAGS = ("run", "action", "config", "address", "path", "names")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version  # Slow to import, and only needed here.

        print(f"rbserver {version('rbserver')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rbserver", description="A shared replay buffer.")
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser(
        "serve",
        allow_abbrev=False,
        help="serve tables",
        description="Serve tables until Ctrl-C or SIGTERM. Flags replace the config's values.",
    )
    command.set_defaults(run=_serve)
    command.add_argument("config", nargs="?", metavar="CONFIG.toml")
    place = command.add_mutually_exclusive_group()
    place.add_argument("--name", help="serve from shared memory, freed on stop (default: default)")
    place.add_argument("--dir", help="serve from this directory, whose files outlive the server")
    for key, (metavar, text) in (_TABLE_FLAGS | _SERVER_FLAGS).items():
        kind: Any = {"metavar": metavar} if metavar else {"action": "store_const", "const": True}
        command.add_argument(f"--{key.replace('_', '-')}", help=text, **kind)

    text = "make keys for a server and its clients"
    command = commands.add_parser("keygen", allow_abbrev=False, help=text, description=text)
    command.set_defaults(run=_keygen)
    command.add_argument("path", metavar="DIR", help="the server's keys; made if it is missing")
    command.add_argument("names", metavar="CLIENT", nargs="*", help="(default: client)")
    command.add_argument("--rights", default="", metavar="LIST", help="any of clear,load,finish")
    command.add_argument("--out", metavar="DIR", help="put the clients' keys here instead")

    for name, text in (
        ("status", "show a server's tables and clients"),
        ("top", "show them live"),
        ("health", "exit with status 0 if the server answers, and 1 if not"),
    ):
        command = commands.add_parser(name, allow_abbrev=False, help=text, description=text)
        command.set_defaults(run=_watch, action=name)
        command.add_argument(
            "address", metavar="ADDRESS", nargs="?", default="default", help=_ADDRESS_HELP
        )
        command.add_argument("--key", metavar="FILE", help=_KEY_HELP)
        command.add_argument("--timeout", default=2, metavar="S", help="(default: 2)")
        if name != "health":
            command.add_argument(
                "--interval", default=1, metavar="S", help="for rates (default: 1)"
            )
        if name == "status":
            command.add_argument("--json", action="store_true")

    for name, text in (
        ("save", "save a served table as a snapshot, while it is in use"),
        ("load", "replace a served table's rows by a snapshot's"),
        ("import", "fill a served table from a TorchRL checkpoint, Minari, HDF5 or .npz"),
        ("export", "write a served table as a TorchRL checkpoint, HDF5 or .npz"),
    ):
        command = commands.add_parser(name, allow_abbrev=False, help=text, description=text)
        is_snapshot = name in ("save", "load")
        command.set_defaults(run=_stored if is_snapshot else _converted, action=name)
        command.add_argument("address", metavar="ADDRESS", help=_ADDRESS_HELP)
        command.add_argument(
            "path",
            metavar="PATH",
            help="the snapshot's folder" if is_snapshot else "the file or folder",
        )
        command.add_argument("--table", help="needed if the server has several")
        command.add_argument("--key", metavar="FILE", help=_KEY_HELP)
        if name == "save":
            command.add_argument("--metadata", default="null", metavar="JSON")
        if name == "import":
            command.add_argument("--keys", nargs="+", metavar="NAME", help="the arrays to take")
            ends = command.add_mutually_exclusive_group()
            ends.add_argument("--end-key", nargs="+", metavar="NAME", help="what marks episodes")
            ends.add_argument("--no-ends", action="store_true", help="the rows are one episode")
            command.add_argument("--ndim", type=int, help="that of a TorchRL checkpoint's storage")
        if name == "export":
            formats = "npz, hdf5, torchrl, torchrl-flat, torchrl-nested or torchrl-h5"
            command.add_argument("--format", help=f"{formats} (default: by the suffix, or torchrl)")

    text = "describe a snapshot, a table or a server's directory"
    command = commands.add_parser("inspect", allow_abbrev=False, help=text, description=text)
    command.set_defaults(run=_stored, action="inspect")
    command.add_argument("path", metavar="PATH")
    command.add_argument("--verify", action="store_true", help="read all of it, and check it")
    return parser


def _summary(settings: Settings) -> str:
    parts = [f"{settings.capacity:,} rows"]
    if settings.schema:
        parts[0] += f" of {settings.schema.row_bytes:,} bytes"
    parts += map(repr, settings.frames)
    if settings.keep:
        parts.append(f"keep={settings.keep}")
    if settings.on_full:
        parts.append(f"a queue (on_full: {settings.on_full})")
    if settings.min_size > 1:
        parts.append(f"min_size {settings.min_size:,}")
    if settings.samples_per_insert:
        parts.append(
            f"{settings.samples_per_insert:g} samples per insert "
            f"(tolerance {settings.tolerance:,g})"
        )
    if settings.priorities:
        parts.append(f"alpha {settings.priorities.alpha:g}, eps {settings.priorities.eps:g}")
    return ", ".join(parts)


def _serve(arguments: argparse.Namespace) -> None:
    if arguments.config is None and arguments.capacity is None:
        raise ArgumentError("Give a config file, or a size such as --capacity 1M.")
    flags = {key: getattr(arguments, key) for key in ("name", "dir", *_TABLE_FLAGS, *_SERVER_FLAGS)}
    config = configs.load(arguments.config, flags, "default")

    def announce(ports: Ports) -> None:
        lines = [f"  {name}: {_summary(table)}" for name, table in config.tables.items()]
        if ports.tcp and config.tcp:
            access = ", key=...)" if config.tcp.keys else ")  # Insecure: anybody may connect."
            lines.insert(0, f"Or, over TCP: connect({str(ports.tcp)!r}{access}")
        if ports.metrics:
            lines.append(f"Metrics: {str(ports.metrics).replace('tcp', 'http', 1)}/metrics")
        text = "\n".join([f"Ready: connect({str(config.address)!r})", *lines, ""])
        with contextlib.suppress(OSError):  # Nobody reading it is no reason to stop serving.
            os.write(1, text.encode(errors="backslashreplace"))

    serve(config, announce)


def _keygen(arguments: argparse.Namespace) -> None:
    folder, rights = as_path("DIR", arguments.path), keys.checked_rights(arguments.rights)
    out = as_path("--out", arguments.out) if arguments.out else folder
    print("\n".join(keys.generate(folder, out, arguments.names or ["client"], rights)))


def _watch(arguments: argparse.Namespace) -> None:
    from rbserver.cli import watching

    getattr(watching, arguments.action)(arguments)


def _stored(arguments: argparse.Namespace) -> None:
    from rbserver.cli import stored  # It imports NumPy, which a server does without.

    getattr(stored, arguments.action)(arguments)


def _converted(arguments: argparse.Namespace) -> None:
    from importlib import metadata

    # The converters are the client's, which this package does not import.
    for entry in metadata.entry_points(group="rbserver.commands", name="convert"):
        entry.load()(arguments)
        return
    raise ArgumentError("This copy of rbserver is not installed. Install it with pip.")


def main(argv: Sequence[str] | None = None) -> int:
    arguments, unknown = _parser().parse_known_args(argv)
    try:
        if unknown:
            flags = [
                f"--{key.replace('_', '-')}" for key in vars(arguments) if key not in _NOT_FLAGS
            ]
            advice = suggest(unknown[0].partition("=")[0], flags)
            raise ArgumentError(f"{show(unknown[0])} is not an option of this command. {advice}")
        arguments.run(arguments)
    except ReplayError as error:
        print(f"rbserver: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    return 0
