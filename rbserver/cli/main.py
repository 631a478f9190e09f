"""The `rbserver` command's arguments, output and exit status."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rbserver import log
from rbserver.cli import display
from rbserver.errors import ArgumentError, ReplayError
from rbserver.service import config as configs
from rbserver.service.server import Ports, serve
from rbserver.table import system
from rbserver.values import as_path, show, suggest
from rbserver.wire import keys

_TABLE_FLAGS = {
    "capacity": ("N", "rows that the table holds: 1000000, 1e6 or 1M"),
    "kind": ("KIND", "replay (the default) or queue"),
    "keep": ("RULE", "which rows a full table keeps, if not the newest: best:KEY or reservoir"),
    "on_full": ("WHAT", "what a full queue does: wait (the default) or drop_oldest"),
    "tasks": ("A,B", "make it a queue whose rows are leased once to each of these tasks"),
    "attempts": ("N", "leases that a row may fail in one task before it is dropped (default 3)"),
    "reserve": (
        "WHEN",
        "take all of its memory at once (full, the default), or as it fills (lazy)",
    ),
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
_YES_HELP = "do not ask before deleting rows"
_EXAMPLES = {
    "serve": [
        "serve --name pong --capacity 1M",
        "serve run.toml --listen tcp://*:5555 --keys keys",
    ],
    "check": ["check run.toml"],
    "list": ["list"],
    "stop": ["stop pong"],
    "clean": ["clean", "clean pong --yes"],
    "clear": ["clear pong --table replay"],
    "finish": ["finish pong"],
    "keygen": ["keygen keys collector learner"],
    "status": ["status pong", "status tcp://host:5555 --key keys/learner.key --json"],
    "top": ["top pong"],
    "health": ["health pong --timeout 10"],
    "save": ["save pong saved/pong"],
    "load": ["load pong saved/pong"],
    "import": ["import robot demos.hdf5"],
    "export": ["export robot rows.parquet"],
    "inspect": ["inspect saved/pong --verify"],
}
_NOT_FLAGS = ("run", "action", "config", "address", "path", "names")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version  # Slow to import, and only needed here.

        print(f"rbserver {version('rbserver')}")
        parser.exit()


def _examples(commands: Iterable[str]) -> dict[str, Any]:
    text = "\n  rbserver ".join(["examples:", *commands])
    return {"epilog": text, "formatter_class": argparse.RawDescriptionHelpFormatter}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rbserver",
        description="A shared replay buffer.",
        **_examples(_EXAMPLES[name][0] for name in ("serve", "list", "top", "save", "stop")),
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, text: str, more: str = "") -> argparse.ArgumentParser:
        description = f"{text[0].upper()}{text[1:]}. {more}"
        return commands.add_parser(
            name,
            allow_abbrev=False,
            help=text,
            description=description,
            **_examples(_EXAMPLES[name]),
        )

    command = add(
        "serve", "serve tables until Ctrl-C or SIGTERM", "Flags replace the config's values."
    )
    command.set_defaults(run=_serve)
    command.add_argument("config", nargs="?", metavar="CONFIG.toml")
    place = command.add_mutually_exclusive_group()
    place.add_argument("--name", help="serve from shared memory, freed on stop (default: default)")
    place.add_argument("--dir", help="serve from this directory, whose files outlive the server")
    for key, (metavar, text) in (_TABLE_FLAGS | _SERVER_FLAGS).items():
        kind: Any = {"metavar": metavar} if metavar else {"action": "store_const", "const": True}
        command.add_argument(f"--{key.replace('_', '-')}", help=text, **kind)

    command = add("check", "check a config, and show what it would serve")
    command.set_defaults(run=_manage, action="check")
    command.add_argument("config", metavar="CONFIG.toml")

    command = add("list", "list the named servers that run, and the memory that dead ones left")
    command.set_defaults(run=_manage, action="list_servers")

    command = add("stop", "stop a server on this machine, and wait for it")
    command.set_defaults(run=_manage, action="stop")
    command.add_argument("address", metavar="ADDRESS", help="a server's name or ./directory")
    command.add_argument("--yes", "-y", action="store_true", help=_YES_HELP)

    command = add("clean", "free the memory that dead servers left")
    command.set_defaults(run=_manage, action="clean")
    command.add_argument("names", metavar="NAME", nargs="*", help="(default: all with no clients)")
    command.add_argument("--yes", "-y", action="store_true", help=_YES_HELP)

    for name, text in (
        ("clear", "delete a served table's rows"),
        ("finish", "end a run: writes and waits on the table raise Finished"),
    ):
        command = add(name, text)
        command.set_defaults(run=_stored, action=name)
        command.add_argument("address", metavar="ADDRESS", help=_ADDRESS_HELP)
        command.add_argument("--table", help="needed if the server has several")
        command.add_argument("--key", metavar="FILE", help=_KEY_HELP)
        if name == "clear":
            command.add_argument("--yes", "-y", action="store_true", help=_YES_HELP)

    command = add("keygen", "make keys for a server and its clients")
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
        command = add(name, text)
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
        ("import", "fill a served table from a dataset or a TorchRL checkpoint"),
        ("export", "write a served table as a TorchRL checkpoint, HDF5, .npz or Parquet"),
    ):
        command = add(name, text)
        is_snapshot = name in ("save", "load")
        command.set_defaults(run=_stored if is_snapshot else _converted, action=name)
        command.add_argument("address", metavar="ADDRESS", help=_ADDRESS_HELP)
        command.add_argument(
            "path",
            metavar="PATH",
            help="the snapshot's folder" + ", or a server's folder of them" * (name == "load")
            if is_snapshot
            else "the file or folder",
        )
        command.add_argument("--table", help="needed if the server has several")
        command.add_argument("--key", metavar="FILE", help=_KEY_HELP)
        if name in ("load", "import"):
            command.add_argument("--yes", "-y", action="store_true", help=_YES_HELP)
        if name == "save":
            command.add_argument("--metadata", default="null", metavar="JSON")
        if name == "import":
            command.add_argument(
                "--keys", nargs="+", metavar="NAME", help="the arrays or features to take"
            )
            ends = command.add_mutually_exclusive_group()
            ends.add_argument("--end-key", nargs="+", metavar="NAME", help="what marks episodes")
            ends.add_argument("--no-ends", action="store_true", help="the rows are one episode")
            command.add_argument("--ndim", type=int, help="that of a TorchRL checkpoint's storage")
        if name == "export":
            formats = "npz, hdf5, parquet, torchrl, torchrl-flat, torchrl-nested or torchrl-h5"
            command.add_argument("--format", help=f"{formats} (default: by the suffix, or torchrl)")

    command = add("inspect", "describe a snapshot, a table or a server's directory")
    command.set_defaults(run=_stored, action="inspect")
    command.add_argument("path", metavar="PATH")
    command.add_argument("--verify", action="store_true", help="read all of it, and check it")
    return parser


def _serve(arguments: argparse.Namespace) -> None:
    if arguments.config is None and arguments.capacity is None:
        raise ArgumentError("Give a config file, or a size such as --capacity 1M.")
    flags = {key: getattr(arguments, key) for key in ("name", "dir", *_TABLE_FLAGS, *_SERVER_FLAGS)}
    config = configs.load(arguments.config, flags, "default")

    def announce(ports: Ports) -> None:
        lines = [f"  {name}: {display.summary(table)}" for name, table in config.tables.items()]
        if ports.tcp and config.tcp:
            access = ", key=...)" if config.tcp.keys else ")  # Insecure: anybody may connect."
            lines.insert(0, f"Or, over TCP: connect({str(ports.tcp)!r}{access}")
        if ports.metrics:
            lines.append(f"Metrics: {str(ports.metrics).replace('tcp', 'http', 1)}/metrics")
        text = "\n".join([f"Ready: connect({str(config.address)!r})", *lines, ""])
        with contextlib.suppress(OSError):  # Nobody reading it is no reason to stop serving.
            os.write(1, text.encode(errors="backslashreplace"))

    log.to_standard_error(routine=True)
    serve(config, announce)


def _keygen(arguments: argparse.Namespace) -> None:
    folder, rights = as_path("DIR", arguments.path), keys.checked_rights(arguments.rights)
    out = as_path("--out", arguments.out) if arguments.out else folder
    print("\n".join(keys.generate(folder, out, arguments.names or ["client"], rights)))


def _watch(arguments: argparse.Namespace) -> None:
    from rbserver.cli import watching

    getattr(watching, arguments.action)(arguments)


def _manage(arguments: argparse.Namespace) -> None:
    from rbserver.cli import managing

    getattr(managing, arguments.action)(arguments)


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
        system.require_kernels("This command")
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
