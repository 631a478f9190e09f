"""Checking the numbers and names that people give, in code, flags and configs alike."""

import contextlib
import difflib
import math
import operator
import os
import re
import reprlib
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any

from rbserver.errors import ArgumentError

_SIZE = re.compile(r"(\d+(?:\.\d+)?(?:e\+?\d{1,2})?)\s*([kmg]?)", re.ASCII)
_COMMA_GROUPS = re.compile(r"[1-9]\d{0,2}(,\d{3})+", re.ASCII)
_DOT_GROUP = re.compile(r"[1-9]\d{0,2}\.\d{3}", re.ASCII)
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
_BYTES = re.compile(r"(.*?)\s*(?:([kmg])(i?))?b", re.ASCII | re.IGNORECASE)
_DURATION = re.compile(r"(\d+(?:\.\d+)?)\s*(s|m|min|h|d)", re.ASCII)
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_OTHERS_FOR_CAPACITY = ("max_size", "maxsize", "buffer_size", "size", "maxlen", "max_length")
_NAME = re.compile(r"\w[\w.-]*")
_MAX_NAME_BYTES = 100

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80


def show(value: object) -> str:
    """A value for a message: quoted, escaped and short."""
    return str(value) if isinstance(value, Decimal) else _short.repr(value)


def printable(text: str) -> str:
    """Somebody else's text, made safe for a terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def suggest(given: object, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or else lists them."""
    options = list(known)
    text = str(given).lower()
    if text.strip("-").replace("-", "_") in _OTHERS_FOR_CAPACITY:
        text = next((own for own in options if own.strip("-") == "capacity"), text)
    near = difflib.get_close_matches(text, options, n=1)
    if near:
        return f"Did you mean {near[0]!r}?"
    return f"Choose from {', '.join(map(repr, options))}."


def choice(name: str, value: object, options: tuple[str | None, ...]) -> None:
    if not (value is None or isinstance(value, str)) or value not in options:
        known = [option for option in options if option]
        raise ArgumentError(f"{name}={show(value)} is unknown. {suggest(value, known)}")


def whole(name: str, value: Any, lowest: int = 0, highest: int = 2**62) -> int:
    """An integer of any integer type, within bounds."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < lowest:
        raise ArgumentError(f"{name} must be a whole number, at least {lowest}, not {show(value)}.")
    if number > highest:
        raise ArgumentError(f"{name} must be at most {highest:,}, not {show(value)}.")
    return number


def size(name: str, value: object, lowest: int = 0, highest: int = 2**62) -> int:
    """A count written as 1_000_000, 1e6 or "1M"."""
    if not isinstance(value, str | float | Decimal):
        return whole(name, value, lowest, highest)
    text = str(value).strip().lower().replace("_", "")
    if _DOT_GROUP.fullmatch(text):
        raise ArgumentError(
            f"{name} = {text} is ambiguous. Write thousands as {text.replace('.', '_')}."
        )
    match = _SIZE.fullmatch(text.replace(",", "") if _COMMA_GROUPS.fullmatch(text) else text)
    number = Decimal(match[1]) * _SUFFIXES[match[2]] if match and len(text) < 40 else None
    if number is None or number != int(number):
        raise ArgumentError(
            f'{name} must be a whole number such as 1_000_000, 1e6 or "1M", not {show(value)}.'
        )
    return whole(name, int(number), lowest, highest)


def byte_size(name: str, value: object, lowest: int = 0, highest: int = 2**62) -> int:
    """As `size`, or with a unit: "64MB" is of 1,000s, and "64MiB" of 1,024s."""
    if not (match := isinstance(value, str) and _BYTES.fullmatch(value.strip())):
        return size(name, value, lowest, highest)
    suffix = (match[2] or "").lower()
    if _DOT_GROUP.fullmatch(match[1]) or not re.fullmatch(r"\d{1,20}(\.\d{1,9})?", match[1]):
        raise ArgumentError(f'{name} must be a size such as "64MB" or "1.5GiB", not {show(value)}.')
    unit = 1024 ** list(_SUFFIXES).index(suffix) if match[3] else _SUFFIXES[suffix]
    return whole(name, int(Decimal(match[1]) * unit), lowest, highest)


def duration(name: str, value: object, highest: float) -> float:
    """Seconds, or text such as "10m"."""
    if isinstance(value, str) and (match := _DURATION.fullmatch(value.strip().lower())):
        value = float(match[1]) * _SECONDS[match[2]]
    return real(f'{name} (seconds, or such as "10m" or "2h")', value, highest)


def real(name: str, value: Any, highest: float = math.inf) -> float:
    """A finite number from 0 to `highest`."""
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.nan
    if not (math.isfinite(number) and 0 <= number <= highest):
        bounds = "at least 0" if highest == math.inf else f"from 0 to {highest:g}"
        raise ArgumentError(f"{name} must be a finite number, {bounds}, not {show(value)}.")
    return number


def seconds(value: Any, name: str = "timeout") -> float:
    """A timeout, with None as infinity."""
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if value is None or float(value) == math.inf:
            return math.inf
    return real(name, value)


def file_name(what: str, value: object) -> str:
    """A name that is safe as one part of a path."""
    if isinstance(value, str) and _NAME.fullmatch(value) and len(value.encode()) <= _MAX_NAME_BYTES:
        return value
    raise ArgumentError(
        f"{show(value)} cannot be {what}. Use up to {_MAX_NAME_BYTES} letters, digits, "
        "'_', '-' and '.', starting with a letter, a digit or '_'."
    )


def as_path(what: str, value: object) -> Path:
    """A path as somebody gave it, made absolute."""
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise ArgumentError(f"{what} must be a path, not {show(value)}.")
    return Path(os.path.expanduser(text)).absolute()


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ArgumentError(f"{name} must be True or False, not {show(value)}.")
    return value
