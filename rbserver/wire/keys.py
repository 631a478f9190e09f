"""CURVE keys and the list of clients, as `rbserver keygen` writes them. See docs/deployment.md."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import tomli
import zmq
from zmq.utils import z85

from rbserver import values
from rbserver.errors import ArgumentError, FormatError
from rbserver.table import system
from rbserver.values import as_path

VERSION = 1
RIGHTS = ("clear", "load", "finish")
SERVER_FILE, LIST_FILE = "server.key", "clients.toml"
VARIABLE = "RBSERVER_KEY"
_MAX_BYTES = 16 << 20
_LIST_START = f"""\
# The clients that may connect. Remove an entry to shut that client out; no restart is needed.
# The rights are {", ".join(map(json.dumps, RIGHTS))}.
version = {VERSION}
"""


class ClientKey(NamedTuple):
    secret: bytes
    server: bytes  # The server's public key.

    def __repr__(self) -> str:
        return "<a client's key>"


class Listed(NamedTuple):
    name: str
    rights: frozenset[str]


def checked_rights(given: object) -> tuple[str, ...]:
    """From a list, or from names with commas between them."""
    names = [name.strip() for name in given.split(",")] if isinstance(given, str) else given
    if not isinstance(names, list | tuple):
        raise ArgumentError(f'rights must be a list such as ["finish"], not {values.show(given)}.')
    for name in filter(None, names):
        values.choice("right", name, RIGHTS)
    return tuple(right for right in RIGHTS if right in names)


def _read(path: Path) -> dict[str, Any]:
    with system.explained(f"read {str(path)!r}"):
        file = system.Descriptor(path, os.O_RDONLY)
        raw = os.read(file.fd, min(os.fstat(file.fd).st_size or 4096, _MAX_BYTES))
    try:
        document = tomli.loads(raw.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        problem = error if isinstance(error, tomli.TOMLDecodeError) else "it is not text"
        raise FormatError(f"{str(path)!r} is not valid TOML ({problem}). Correct it.") from None
    if document.get("version") != VERSION:
        raise FormatError(
            f"{str(path)!r} is not from this release's `rbserver keygen`. Check the path, or "
            "upgrade rbserver."
        )
    return document


def _key_in(section: Any, name: str, path: Path, advice: str) -> bytes:
    try:
        key: bytes = section[name].encode()
        if len(key) == 40 and z85.encode(z85.decode(key)) == key:
            return key
    except Exception:  # z85 raises several kinds, and none of their messages may show a secret.
        pass
    raise FormatError(f"{str(path)!r} has no valid {name!r} key. {advice}")


def server_secret(folder: Path) -> bytes:
    path = folder / SERVER_FILE
    if not os.path.lexists(path):
        raise ArgumentError(f"There is no {str(path)!r}. Make it with `rbserver keygen DIR`.")
    return _key_in(_read(path), "secret", path, "Make new keys with `rbserver keygen`.")


def client_key_path(given: object) -> str | None:
    """`given`, or else the environment's."""
    given = os.environ.get(VARIABLE) or None if given is None else given
    return None if given is None else str(as_path("key", given))


def client_key(file: str | Path) -> ClientKey:
    path = Path(file)
    document = _read(path)
    advice = "Give a client's .key file, as `rbserver keygen` made it."
    return ClientKey(*(_key_in(document, name, path, advice) for name in ClientKey._fields))


def listed_clients(folder: Path) -> dict[str, Listed]:
    """By public key."""
    path, listed = folder / LIST_FILE, {}
    clients = _read(path).get("clients", {})
    try:
        for name, entry in clients.items():
            public = _key_in(entry, "public", path, f"Correct or remove {values.show(name)}.")
            if unknown := entry.keys() - {"public", "rights"}:
                raise ArgumentError(f"{values.show(min(unknown))} is not 'public' or 'rights'.")
            listed[public.decode()] = Listed(
                name, frozenset(checked_rights(entry.get("rights", [])))
            )
    except (ArgumentError, AttributeError) as error:
        raise FormatError(f"In {str(path)!r}: {error}") from None
    return listed


def _write(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.new")
    file = system.Descriptor(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW)
    with open(file.fd, "w", encoding="utf-8", closefd=False) as stream:
        stream.write(text)
    os.fsync(file.fd)
    temporary.replace(path)


def _write_secret(path: Path, **keys: bytes) -> None:
    lines = [f'{name} = "{key.decode()}"\n' for name, key in keys.items()]
    _write(path, f"# Keep this file secret.\nversion = {VERSION}\n{''.join(lines)}")


def write_server_keys(folder: Path, secret: bytes, client_public: bytes) -> None:
    """For a server with one client key, which has every right."""
    _write_secret(folder / SERVER_FILE, secret=secret)
    _write(folder / LIST_FILE, _LIST_START + _entry("client", client_public, RIGHTS))


def _entry(name: str, public: bytes, rights: tuple[str, ...]) -> str:
    return f'\n[clients."{name}"]\npublic = "{public.decode()}"\nrights = {json.dumps(rights)}\n'


def generate(folder: Path, out: Path, names: Iterable[str], rights: tuple[str, ...]) -> list[str]:
    """Make whichever keys are missing, and list the new clients. Returns a line about each."""
    names = [values.file_name("a client's name", name) for name in dict.fromkeys(names)]
    if "server" in names:
        raise ArgumentError("A client cannot be called 'server'. Choose another name.")
    with system.explained(f"write keys in {str(folder)!r}"):
        system.make_folder(folder)
        lock = system.Lock(folder, os.O_RDONLY | os.O_DIRECTORY)
        lock.take_whole(wait=True)
        is_new = not os.path.lexists(folder / SERVER_FILE)
        secret = zmq.curve_keypair()[1] if is_new else server_secret(folder)
        server = zmq.curve_public(secret)
        listed = listed_clients(folder) if (folder / LIST_FILE).exists() else {}
        kept = [name for name in names if _has_key(name, out, listed, server, rights)]
        if is_new:
            _write_secret(folder / SERVER_FILE, secret=secret)
        system.make_folder(out)
        text = (
            (folder / LIST_FILE).read_text("utf-8")
            if (folder / LIST_FILE).exists()
            else _LIST_START
        )
        for name in (name for name in names if name not in kept):
            public, own = zmq.curve_keypair()
            _write_secret(out / f"{name}.key", secret=own, server=server)
            text += _entry(name, public, rights)
        _write(folder / LIST_FILE, text)
    made = [(folder / SERVER_FILE, is_new), *((out / f"{n}.key", n not in kept) for n in names)]
    return [f"{'Made' if new else 'Kept'} {str(path)!r}" for path, new in made]


def _has_key(
    name: str, out: Path, listed: dict[str, Listed], server: bytes, rights: tuple[str, ...]
) -> bool:
    """Whether this client is set up already. A key that was struck off the list is replaced."""
    path = out / f"{name}.key"
    key = client_key(path) if path.exists() else None
    if key and key.server != server:
        raise ArgumentError(f"{str(path)!r} is a key for another server. Move it away.")
    if all(entry.name != name for entry in listed.values()):
        return False
    entry = key and listed.get(zmq.curve_public(key.secret).decode())
    if not entry or entry.name != name:
        raise ArgumentError(
            f"{name!r} is listed already, with a key that is not in {str(out)!r}. To replace that "
            f"key, first remove its entry from {LIST_FILE}."
        )
    if rights and entry.rights != set(rights):
        raise ArgumentError(f"{name!r} is listed with other rights. Change them in {LIST_FILE}.")
    return True
