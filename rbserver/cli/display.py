"""A server's figures as lines of text, 80 columns wide where the names allow."""

from rbserver.table.meters import Figures
from rbserver.values import printable

_BAR = 20
_BOLD, _DIM, _RED, _GREEN, _YELLOW = 1, 2, 31, 32, 33
_WAITS = {"write": "waits to write", "sample": "waits for rows"}


def _short(number: float | None, unit: str = "") -> str:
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


def _state(client: Figures) -> tuple[str, int]:
    if client["stalled"]:
        return f"stalled {client['idle_s']:,.0f} s", _RED
    if client["waiting"]:
        return _WAITS.get(client["waiting"], "waits"), _YELLOW
    return ("active", _GREEN) if client["idle_s"] < 2 else ("idle", _DIM)


def lines(tables: dict[str, Figures], colour: bool) -> list[str]:
    def paint(text: str, style: int) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if colour else text

    result: list[str] = []
    for name, table in tables.items():
        filled = round(min(table["fill"], 1) * _BAR)
        bar = f"[{paint('#' * filled, _GREEN)}{paint('.' * (_BAR - filled), _DIM)}]"
        notes = ["queue"] * (table["kind"] == "queue") + ["finished"] * table["finished"]
        title = printable(name) + (f" ({', '.join(notes)})" if notes else "")
        age = "-" if table["sample_age"] is None else f"{_short(table['sample_age'])} rows"
        losses = "dropped" if table["kind"] == "queue" else "stale_updates"
        cells = [
            ("written", f"{_short(table['write_count'])}, {_short(table['write_rate'])}/s"),
            ("replay ratio", _short(table["replay_ratio"])),
            ("writers blocked", _seconds(table["writers_blocked_s"])),
            ("sampled", f"{_short(table['sample_count'])}, {_short(table['sample_rate'])}/s"),
            ("sample age", age),
            ("samplers blocked", _seconds(table["samplers_blocked_s"])),
        ]
        result.append(
            f"{paint(title, _BOLD)}  {bar} {table['fill']:.0%}  {table['rows']:,} of "
            f"{table['capacity']:,} rows  {_short(table['bytes'], 'B')}"
        )
        for row in (cells[:3], cells[3:]):
            texts = [
                f"{paint(label.ljust(width), _DIM)} {value:<{room}}"
                for (label, value), width, room in zip(row, (7, 12, 16), (15, 11, 0), strict=True)
            ]
            result.append("  " + " ".join(texts))
        if table[losses] or losses == "stale_updates":
            result.append(f"  {paint(losses.replace('_', ' '), _DIM)} {table[losses]:,}")
        clients = sorted(table["clients"], key=lambda client: not client["stalled"])
        width = max([32, *(len(client["name"]) for client in clients)])
        if clients:
            heading = f"{'client':<{width}} {'writes/s':>8} {'samples/s':>9} {'blocked':>9}  state"
            result.append("  " + paint(heading, _DIM))
        for client in clients:
            result.append(
                f"  {printable(client['name']):<{width}} {_short(client['write_rate']):>8} "
                f"{_short(client['sample_rate']):>9} {_seconds(client['blocked_s']):>9}  "
                f"{paint(*_state(client))}"
            )
        result.append("")
    return result[:-1]
