"""The log, which is the standard library's logger "rbserver"."""

import logging
import math
import time

from rbserver.values import printable

log = logging.getLogger("rbserver")

_REFUSAL_GAP_S = 1.0


def to_standard_error(*, routine: bool) -> None:
    """For this package's own processes. Without `routine`, only what needs somebody's attention."""
    logging.raiseExceptions = False  # The log may be on the disk that is full.
    logging.basicConfig(format="%(asctime)s rbserver: %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    log.setLevel(logging.INFO if routine else logging.WARNING)


class _Refusals:
    """A line a second at most, since anybody who can reach the port can cause them."""

    def __init__(self) -> None:
        self._last, self._left_out = -math.inf, 0

    def __call__(self, what: str, why: object) -> None:
        if time.monotonic() < self._last + _REFUSAL_GAP_S:
            self._left_out += 1
            return
        more = f" ({self._left_out:,} more since the last such line)" * bool(self._left_out)
        self._last, self._left_out = time.monotonic(), 0
        log.info("refused %s%s: %s", printable(what), more, printable(str(why)))


refused = _Refusals()
