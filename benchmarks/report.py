"""Writing results into the docs."""

import os
import platform
import re
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"


def number(value):
    return f"{value:,.{0 if value >= 100 else 1 if value >= 2 else 2}f}"


def cell(figure, unit=""):
    return f"{number(figure.median)}{unit} ±{figure.spread:.0%}" if figure else ""


def table(header, rows):
    lines = header, ["---"] + ["---:"] * (len(header) - 1), *rows
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = re.sub(r"\((R|TM)\)| Processor", "", model[1]) if model else platform.machine()
    return f"Measured on {os.cpu_count()} cores of {name}.\n"


def publish(section, *tables, name="performance.md"):
    """Print the tables, and put them between the page's two `<!-- section -->` marks."""
    page, mark = DOCS / name, f"<!-- {section} -->"
    text = "\n".join([*tables, machine()])
    print(text, flush=True)
    before, _, after = re.split(f"^{mark}$", page.read_text(), flags=re.MULTILINE)
    page.write_text(f"{before}{mark}\n\n{text}\n{mark}{after}")


def chart(speed_ups):
    """`speed_ups` has, for each line's title, a `Figure` for each of our modes."""
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    _, axes = plt.subplots(figsize=(8, 0.3 * len(speed_ups) + 1), layout="constrained")
    modes = list(dict.fromkeys(mode for line in speed_ups.values() for mode in line))
    for place, mode in enumerate(modes):
        rows, figures = zip(
            *((row, line[mode]) for row, line in enumerate(speed_ups.values()) if mode in line),
            strict=True,
        )
        axes.errorbar(
            [figure.median for figure in figures],
            [row + (place - (len(modes) - 1) / 2) * 0.17 for row in rows],
            xerr=[[f.median - f.low for f in figures], [f.high - f.median for f in figures]],
            fmt="os^D"[place],
            markersize=4,
            label=mode,
        )
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    ticks = [0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(speed_ups)), list(speed_ups))
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.set_xlabel("Speed, as a multiple of the fastest peer's")
    axes.figure.legend(loc="outside upper center", ncols=len(modes))
    plt.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})
