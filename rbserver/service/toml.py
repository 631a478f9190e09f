"""Reading a TOML file, whichever editor saved it."""

import codecs
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

import tomli

from rbserver import values
from rbserver.errors import ArgumentError

_MAX_BYTES = 16 << 20


def _text(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = raw.decode("utf-16", "replace")
    else:
        try:
            text = raw.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = raw.decode("cp1252", "replace")
    text = re.sub(r"\r+\n?", "\n", text).rstrip("\x1a")
    # Text pasted from a web page has no-break spaces. Only those within quotes are meant.
    return re.sub(r"""("(?:\\.|[^"\\\n])*"|'[^'\n]*')|\xa0""", lambda m: m[1] or " ", text)


def read(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            raw = stream.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ArgumentError(f"{error.strerror}. Check the path.") from None
    if len(raw) > _MAX_BYTES:
        raise ArgumentError("the file is too large to be a config. Check the path.")
    text = _text(raw)
    try:
        return tomli.loads(text, parse_float=Decimal)
    except (ValueError, RecursionError) as error:
        where = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(where[1]) - 1].strip() if where else ""
        raise ArgumentError(
            f"this is not valid TOML: {error}{f', in {values.show(line)}' if line else ''}. "
            'Write `key = value`, with straight quotes around text and around sizes such as "1M".'
        ) from None
