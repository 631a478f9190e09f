"""A server's settings, from a TOML file, from flags, or both."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from rbserver import values
from rbserver.errors import ArgumentError
from rbserver.service import toml
from rbserver.table import settings
from rbserver.table.fields import Bytes, Compressed, Field, Ragged, Text
from rbserver.table.schema import MAX_DEPTH, too_deep
from rbserver.table.settings import Settings
from rbserver.values import as_path
from rbserver.wire import keys, messages
from rbserver.wire.address import Address, Endpoint

DEFAULT_TABLE = "replay"
_TCP_KEYS = ("listen", "keys", "insecure", "rights", "max_message")
SERVER_KEYS = (*_TCP_KEYS, "metrics", "exit_when_finished")
_TOP_KEYS = ("name", "dir", "tables", "snapshots", *SERVER_KEYS)
_ARGUMENTS: dict[type, tuple[str, ...]] = {
    Field: ("shape", "dtype", "max_bytes", "max_len", "pad", "default", "scale", "codec"),
    Compressed: ("shape", "dtype", "codec", "ratio", "quality"),
    Text: ("max_bytes", "mean", "dtype"),
    Ragged: ("max_len", "dtype", "shape", "pad", "mean"),
}


_SIZES = {"max_len": values.size, "max_bytes": values.byte_size}
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", re.ASCII)


class Snapshots(NamedTuple):
    folder: str
    every_s: float  # 0 for only on a stop.
    keep: int


class Tcp(NamedTuple):
    listen: str
    keys: str | None  # A folder; None lets anybody in.
    rights: tuple[str, ...]  # Everybody's, where there are no keys.
    max_message: int


@dataclass(frozen=True)
class Config:
    address: Address
    tables: dict[str, Settings]
    snapshots: Snapshots | None = None
    recover: bool = False
    tcp: Tcp | None = None
    metrics: Endpoint | None = None
    exit_when_finished: bool = False


def load(path: object | None, flags: Mapping[str, object], default_name: str) -> Config:
    """Flags are `recover`, the server's keys and a table's. They replace the file's values."""
    flags = {key: value for key, value in flags.items() if value is not None}
    _check_keys(flags, ("name", "dir", "recover", "tables", *SERVER_KEYS, *settings.KEYS), "")
    recover = bool(flags.get("recover"))
    table_flags = {key: value for key, value in flags.items() if key in settings.KEYS}
    address = _address(flags, Path.cwd())
    if "keys" in flags:
        flags["keys"] = as_path("keys", flags["keys"])
    if "tables" in flags and (path is not None or table_flags):
        raise ArgumentError(
            "tables= has every table's settings, so it goes with no config and no "
            f"{next(iter(table_flags), 'capacity')}= of its own. Keep one."
        )
    if path is None:
        tables = _given_tables(flags.get("tables", {DEFAULT_TABLE: table_flags}), "tables" in flags)
        return Config(
            address or Address.named(default_name),
            tables,
            None,
            recover,
            *_service(flags, Path.cwd()),
        )

    file = as_path("The config", path)
    try:
        document = toml.read(file)
        _check_keys(document, _TOP_KEYS, "")
        _expand_variables(document, file.parent)
        own_address = _address(document, file.parent)
        tables = _tables(document.get("tables"), table_flags)
        address = address or own_address or Address.named(default_name)
        snapshots = _snapshots(document.get("snapshots"), file.parent, address)
        service = _service({**document, **flags}, file.parent)
    except ArgumentError as error:
        raise type(error)(f"In {str(file)!r}: {error}") from None
    return Config(address, tables, snapshots, recover, *service)


def _expand_variables(document: dict[str, Any], base: Path) -> None:
    """In its names and folders. A folder that exists with a "$" in its name is meant as it is."""

    def value_of(match: re.Match[str]) -> str:
        if not (value := os.environ.get(name := match[1] or match[2])):
            raise ArgumentError(f"${name} is not set. Set it, or write the path in full.")
        return value

    places = [(document, key) for key in ("name", "dir", "keys")]
    for section, key in (*places, (document.get("snapshots"), "dir")):
        text = section.get(key) if isinstance(section, dict) else None
        if isinstance(text, str) and not os.path.isdir(base / os.path.expanduser(text)):
            section[key] = _VARIABLE.sub(value_of, text)  # type: ignore[index]


def _switch(section: Mapping[str, object], key: str) -> bool:
    value = section.get(key, False)
    if not isinstance(value, bool):
        raise ArgumentError(
            f"{key} must be true or false, with no quotes, not {values.show(value)}."
        )
    return value


def _service(section: Mapping[str, object], base: Path) -> tuple[Tcp | None, Endpoint | None, bool]:
    metrics = None
    if "metrics" in section:
        place = str(section["metrics"])
        try:
            metrics = Endpoint.parse(
                f"tcp://{'127.0.0.1:' * place.isdigit()}{place}", listening=True
            )
        except ArgumentError:
            raise ArgumentError(
                f'metrics must be a port, or "HOST:PORT", not {values.show(section["metrics"])}.'
            ) from None
    return _tcp(section, base), metrics, _switch(section, "exit_when_finished")


def _tcp(section: Mapping[str, object], base: Path) -> Tcp | None:
    insecure = _switch(section, "insecure")
    if "listen" not in section:
        for key in _TCP_KEYS:
            if section.get(key, False) is not False:
                raise ArgumentError(f"{key} does nothing without listen. Set both or neither.")
        return None
    listen = Endpoint.parse(section["listen"], listening=True)
    if insecure and "keys" in section:
        raise ArgumentError("keys and insecure are both set. Keep one.")
    if not insecure and "keys" not in section:
        raise ArgumentError(
            "Listening on TCP needs keys. Run `rbserver keygen DIR` and pass --keys DIR, or, on a "
            "network where you trust everybody, pass --insecure."
        )
    if not insecure and "rights" in section:
        raise ArgumentError(
            f"rights is for an insecure server. With keys, list each client's in {keys.LIST_FILE}."
        )
    max_message = section.get("max_message", messages.DEFAULT_MAX_MESSAGE)
    return Tcp(
        str(listen),
        None if insecure else str(_folder(section["keys"], base, "keys")),
        keys.checked_rights(section.get("rights", [])),
        values.byte_size("max_message", max_message, 2_000_000, 2**40),
    )


def _check_keys(section: Mapping[str, object], known: Iterable[str], where: str) -> None:
    for key in section:
        if key in known:
            continue
        advice = values.suggest(key, known)
        if key in settings.KEYS and "snapshots" in known:
            advice = f"It belongs under a table's heading, such as [tables.{DEFAULT_TABLE}]."
        elif key in _TOP_KEYS and "capacity" in known and "[" in where:
            advice = "It belongs at the top, above the first heading."
        raise ArgumentError(f"{values.show(key)} is not a known key{where}. {advice}")


def _address(section: Mapping[str, object], base: Path) -> Address | None:
    if "name" in section and "dir" in section:
        raise ArgumentError(
            f"name ({values.show(section['name'])}) and dir ({values.show(section['dir'])}) are "
            "both set. Keep one: a name lives in shared memory, and a dir outlives the server."
        )
    if "dir" not in section:
        return Address.named(section["name"]) if "name" in section else None
    return Address.directory(_folder(section["dir"], base))


def _folder(value: object, base: Path, key: str = "dir") -> Path:
    relative = isinstance(value, str) and value and not value.startswith("~")
    return as_path(key, base / str(value) if relative else value)


def _snapshots(section: object, base: Path, address: Address) -> Snapshots | None:
    if section is None:
        return None
    if isinstance(section, dict):
        _check_keys(section, ("dir", "every", "keep"), " in [snapshots]")
    if not isinstance(section, dict) or "dir" not in section:
        raise ArgumentError('[snapshots] needs a folder. Put a line like dir = "saved" under it.')
    folder = _folder(section["dir"], base)
    if folder.resolve().is_relative_to(address.tables.resolve()):
        raise ArgumentError("the snapshots' dir is among the live tables. Choose another.")
    every_s = values.duration("every", section.get("every", 0), 1e6)
    return Snapshots(str(folder), every_s, values.size("keep", section.get("keep", 3), 1))


def _given_tables(given: object, named: bool) -> dict[str, Settings]:
    if not (isinstance(given, Mapping) and given) or not all(
        isinstance(own, Mapping) for own in given.values()
    ):
        raise ArgumentError(
            f'tables must be like {{"replay": {{"capacity": 1000}}}}, not {values.show(given)}.'
        )
    tables = {}
    for name, own in given.items():
        values.file_name("a table's name", name)
        _check_keys(own, settings.KEYS, f" of the table {name!r}")
        try:
            tables[name] = Settings.checked({k: v for k, v in own.items() if v is not None})
        except ArgumentError as error:
            raise type(error)(f"The table {name!r}: {error}") if named else error from None
    return tables


def _tables(sections: object, flags: Mapping[str, object]) -> dict[str, Settings]:
    if not isinstance(sections, dict) or not sections:
        raise ArgumentError(
            f"there is no table. Add a [tables.{DEFAULT_TABLE}] heading with a capacity below it."
        )
    if flags and len(sections) > 1:
        raise ArgumentError(
            f"there are {len(sections)} tables, so it is unclear which one {next(iter(flags))} is "
            "for. Set it in the file."
        )
    tables = {}
    for name, section in sections.items():
        values.file_name("a table's name", name)
        if not isinstance(section, dict):
            raise ArgumentError(
                f"{name!r} is directly under [tables]. Put it under a heading that names the "
                f"table, such as [tables.{DEFAULT_TABLE}]."
            )
        _check_keys(section, settings.KEYS, f" in [tables.{name}]")
        try:
            if "schema" in section:
                section["schema"] = _fields(section["schema"], ())
            tables[name] = Settings.checked({**section, **flags})
        except ArgumentError as error:
            raise type(error)(f"[tables.{name}]: {error}") from None
    return tables


def _is_argument(key: str, value: object) -> bool:
    """Or else it is a nested field, which may have any name."""
    if key in ("max_bytes", "max_len"):
        return isinstance(value, int | Decimal) or (isinstance(value, str) and value[:1].isdigit())
    return isinstance(value, {"dtype": str, "shape": list | int, "late": bool}.get(key, ()))


def _fields(node: object, path: tuple[str, ...]) -> object:
    """A field is a dtype's name, or a table of the arguments of Field or another kind."""
    name = values.show(".".join(("schema", *path)))
    if len(path) > MAX_DEPTH:
        raise too_deep()
    if isinstance(node, str):
        node = {"dtype": node}
    if not isinstance(node, dict):
        raise ArgumentError(f'{name} must be like {{ shape = [4], dtype = "float32" }}.')
    given = {key for key, value in node.items() if _is_argument(key, value)}
    if not given:
        return {key: _fields(child, (*path, key)) for key, child in node.items()}
    kind: Any = Text if "max_bytes" in given else Ragged if "max_len" in given else Field
    kind = Compressed if kind is Field and "codec" in node else kind
    _check_keys(node, (*_ARGUMENTS[kind], "late"), f" in {name}")
    try:
        if kind is Text and "dtype" in node:
            values.choice("dtype", (node := dict(node))["dtype"], ("str", "bytes"))
            kind = Bytes if node.pop("dtype") == "bytes" else Text
        if kind is Compressed and "shape" not in node:
            raise ArgumentError("A compressed field needs a shape. Give one.")
        if kind is Field and "pad" in node:
            raise ArgumentError("pad is for a ragged field. Give it a max_len too.")
        if isinstance(node.get("mean"), str):
            node = {
                **node,
                "mean": _SIZES["max_len" if kind is Ragged else "max_bytes"]("mean", node["mean"]),
            }
        return kind(**{k: _SIZES[k](k, v) if k in _SIZES else v for k, v in node.items()})
    except ArgumentError as error:
        raise type(error)(f"{name}: {error}") from None
