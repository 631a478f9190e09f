"""A server's figures as lines of text, 80 columns wide where the names allow."""

from collections.abc import Sequence

from rbserver.table.meters import Figures
from rbserver.table.settings import Settings
from rbserver.values import printable

_BAR = 20
_UNITS = (("d", 86_400), ("h", 3600), ("min", 60))
_BOLD, _DIM, _RED, _GREEN, _YELLOW = 1, 2, 31, 32, 33
_WAITS = {"write": "waits to write", "sample": "waits for rows"}


def short(number: float | None, unit: str = "") -> str:
    """Three digits, and a suffix for thousands."""
    if number is None:
        return "-"
    for suffix in ("", "k", "M", "G", "T"):
        if number < 999.5 or suffix == "T":
            break
        number /= 1000
    digits = f"{number:.3g}" if number >= 1 else f"{round(number, 2):g}"
    return f"{digits} {suffix}{unit}" if unit else f"{digits}{suffix}"


def _seconds(seconds: float) -> str:
    return f"{seconds:,.{0 if seconds >= 100 else 1}f} s"


def summary(settings: Settings) -> str:
    parts = [f"{settings.capacity:,} rows"]
    if settings.schema:
        parts[0] += f" of {settings.schema.row_bytes:,} bytes"
    parts += map(repr, settings.frames)
    if settings.lazy:
        parts.append("reserved as it fills")
    if settings.keep:
        parts.append(f"keep={settings.keep}")
    if settings.tasks:
        parts.append(f"a queue (tasks: {', '.join(settings.tasks)})")
    elif settings.on_full:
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


def duration(seconds: float) -> str:
    unit, size = next(((u, n) for u, n in _UNITS if seconds >= 2 * n), ("s", 1))
    return f"{seconds / size:.3g} {unit}"


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def server_lines(server: Figures) -> list[str]:
    about = f"rbserver {server['version']}, pid {server['pid']}, up {duration(server['uptime_s'])}"
    saved = [
        f"Last snapshot of {name}: "
        + (f"{duration(last['age_s'])} ago, in {last['path']!r}" if last else "none yet")
        for name, last in server["snapshots"].items()
    ]
    return [*map(printable, [about, *saved]), ""]


def _state(client: Figures) -> tuple[str, int]:
    if client["stalled"]:
        return f"stalled {client['idle_s']:,.0f} s", _RED
    if client["waiting"]:
        return _WAITS.get(client["waiting"], "waits"), _YELLOW
    return ("active", _GREEN) if client["idle_s"] < 2 else ("idle", _DIM)


def _task_lines(tasks: dict[str, Figures]) -> list[str]:
    width, counts = (
        max(16, *map(len, tasks)),
        ("backlog", "leased", "finished", "failed", "dropped"),
    )
    rows = [("task", *counts, "oldest")] + [
        (
            printable(name),
            *(short(own[key]) for key in counts),
            _seconds(own["age_s"]) if own["backlog"] else "-",
        )
        for name, own in tasks.items()
    ]
    return [f"{name:<{width}}" + "".join(f"{cell:>10}" for cell in cells) for name, *cells in rows]


def lines(tables: dict[str, Figures], colour: bool) -> list[str]:
    def paint(text: str, style: int) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if colour else text

    result: list[str] = []
    for name, table in tables.items():
        filled = round(min(table["fill"], 1) * _BAR)
        bar = f"[{paint('#' * filled, _GREEN)}{paint('.' * (_BAR - filled), _DIM)}]"
        notes = ["queue"] * (table["kind"] == "queue") + ["finished"] * table["finished"]
        title = printable(name) + (f" ({', '.join(notes)})" if notes else "")
        age = "-" if table["sample_age"] is None else f"{short(table['sample_age'])} rows"
        losses = "dropped" if table["kind"] == "queue" else "stale_updates"
        cells = [
            ("written", f"{short(table['write_count'])}, {short(table['write_rate'])}/s"),
            ("replay ratio", short(table["replay_ratio"])),
            ("writers blocked", _seconds(table["writers_blocked_s"])),
            ("sampled", f"{short(table['sample_count'])}, {short(table['sample_rate'])}/s"),
            ("sample age", age),
            ("samplers blocked", _seconds(table["samplers_blocked_s"])),
        ]
        result.append(
            f"{paint(title, _BOLD)}  {bar} {table['fill']:.0%}  {table['rows']:,} of "
            f"{table['capacity']:,} rows  {short(table['bytes'], 'B')}"
        )
        for row in (cells[:3], cells[3:]):
            texts = [
                f"{paint(label.ljust(width), _DIM)} {value:<{room}}"
                for (label, value), width, room in zip(row, (7, 12, 16), (15, 11, 0), strict=True)
            ]
            result.append("  " + " ".join(texts))
        if table[losses] or losses == "stale_updates":
            result.append(f"  {paint(losses.replace('_', ' '), _DIM)} {table[losses]:,}")
        if tasks := table.get("tasks"):
            heading, *rows = _task_lines(tasks)
            result += ["  " + paint(heading, _DIM), *(f"  {row}" for row in rows)]
        clients = sorted(table["clients"], key=lambda client: not client["stalled"])
        width = max([32, *(len(client["name"]) for client in clients)])
        if clients:
            heading = f"{'client':<{width}} {'writes/s':>8} {'samples/s':>9} {'blocked':>9}  state"
            result.append("  " + paint(heading, _DIM))
        for client in clients:
            result.append(
                f"  {printable(client['name']):<{width}} {short(client['write_rate']):>8} "
                f"{short(client['sample_rate']):>9} {_seconds(client['blocked_s']):>9}  "
                f"{paint(*_state(client))}"
            )
        result.append("")
    return result[:-1]
