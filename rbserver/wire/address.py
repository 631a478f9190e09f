"""Where a server is: a name in shared memory, a directory, or a TCP endpoint."""

import contextlib
import os
import re
import socket
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rbserver import values
from rbserver.errors import ArgumentError, ReplayError, StorageError
from rbserver.values import as_path

SOCKET = "control"
_SHARED_MEMORY = Path("/dev/shm")

_ENDPOINT = re.compile(
    r"tcp://(?:\[([0-9a-f:.]+(?:%\w+)?)\]|([\w.-]+|\*)):(\d{1,5})/?", re.A | re.I
)


class Endpoint(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: object, *, listening: bool = False) -> "Endpoint":
        """To listen, `*` is every IPv4 interface and port 0 is any free port."""
        match = _ENDPOINT.fullmatch(text.strip()) if isinstance(text, str) else None
        host, port = (match[1] or match[2], int(match[3])) if match else ("", -1)
        labels_fit = all(0 < len(part) < 64 for part in host.removesuffix(".").split("."))
        if not (labels_fit and port < 65_536 and (listening or (port > 0 and host != "*"))):
            raise ArgumentError(
                f"{values.show(text)} is not a network address. Write it as tcp://HOST:PORT, "
                "such as tcp://127.0.0.1:5555."
            )
        return cls("0.0.0.0" if host == "*" else host, port)

    def resolve(self) -> list[Any]:
        """IPv4 first. A server listens on the first, and a client tries each."""
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        return sorted(found, key=lambda entry: entry[0] != socket.AF_INET)

    def __str__(self) -> str:
        return f"tcp://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"


def parse(address: object) -> "Address | Endpoint":
    if isinstance(address, str) and "://" in address:
        return Endpoint.parse(address)
    if isinstance(address, str) and re.fullmatch(r"[\w.-]+:\d+", address):
        raise ArgumentError(f"{address!r} is not an address. Did you mean 'tcp://{address}'?")
    return Address.parse(address)


@dataclass(frozen=True)
class Address:
    """A place on this machine."""

    folder: Path
    name: str | None = None  # None for a directory.

    @classmethod
    def named(cls, name: object) -> "Address":
        checked = values.file_name("a server's name", name)
        return cls(_SHARED_MEMORY / f"rbserver-{os.geteuid()}-{checked}", checked)

    @classmethod
    def directory(cls, path: object) -> "Address":
        return cls(as_path("A server's directory", path))

    @classmethod
    def parse(cls, address: object) -> "Address":
        """A path object, or a string with a slash in it, is a directory. Any other is a name."""
        if not isinstance(address, str | os.PathLike):
            raise ArgumentError(
                f"{values.show(address)} is not an address. Give a name, a directory, "
                "tcp://HOST:PORT, or a started server's `.address`."
            )
        if not isinstance(address, str):
            return cls.directory(address)
        if "/" in address or address in (".", ".."):
            return cls.directory(address)
        return cls.named(address)

    def __str__(self) -> str:
        return self.name or str(self.folder)

    @property
    def tables(self) -> Path:
        return self.folder / "tables"

    def check_private(self) -> None:
        """Anybody can make a folder in shared memory, so trust only this user's own."""
        if self.name is None:
            return
        found = self.folder.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise StorageError(
                f"{str(self.folder)!r} is not a folder of this user's. Choose another name."
            )


def named_folders() -> list[Address]:
    """This user's named servers, whether they run or have died."""
    prefix, found = Address.named("x").folder.name[:-1], []
    for folder in sorted(_SHARED_MEMORY.glob(f"{prefix}*")):
        with contextlib.suppress(ReplayError, OSError):
            address = Address.named(folder.name.removeprefix(prefix))
            address.check_private()
            found.append(address)
    return found
