"""Where a server is: a name in shared memory, or a directory."""

import os
import stat
from dataclasses import dataclass
from pathlib import Path

from rbserver import values
from rbserver.errors import ArgumentError, StorageError

SOCKET = "control"
_SHARED_MEMORY = Path("/dev/shm")


def as_path(what: str, value: object) -> Path:
    """A path as somebody gave it, made absolute."""
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise ArgumentError(f"{what} must be a path, not {values.show(value)}.")
    return Path(os.path.expanduser(text)).absolute()


@dataclass(frozen=True)
class Address:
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
                f"{values.show(address)} is not an address. Give a name, a directory, or a "
                "started server's `.address`."
            )
        if not isinstance(address, str):
            return cls.directory(address)
        if "://" in address:
            raise ArgumentError(
                f"{values.show(address)} is a network address, and this release serves one machine "
                "only. Give the server's name or directory."
            )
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
