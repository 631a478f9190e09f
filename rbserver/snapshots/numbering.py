"""Finding a server's numbered snapshots of one table. The server itself uses this: no NumPy."""

import re
from pathlib import Path

FILE = "snapshot.rbs"
DAMAGED = "damaged"  # A file beside one that has failed a check.


def complete(series: Path) -> list[Path]:
    """Oldest first."""
    numbered = [path for path in series.glob("*") if re.fullmatch(r"[0-9]{6,18}", path.name)]
    return sorted((p for p in numbered if (p / FILE).is_file()), key=lambda path: int(path.name))


def newest_number(series: Path) -> int:
    """0 if there are none."""
    return max((int(path.name) for path in complete(series)), default=0)
