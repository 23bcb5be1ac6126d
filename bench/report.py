"""Results as JSON and Markdown."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from .bandwidth import READ
from .peers import FLOOR, OURS, TORCH
from .timing import Row

Results = dict[str, Any]
_SHARES = {
    "wall_share": "Of bandwidth, by wall time",
    "device_share": "Of bandwidth, by device time",
}


def race_of(row: Row) -> tuple[str, str, str]:
    return row["workload"], row["dtype"], row["case"]


def races(rows: Iterable[Row]) -> dict[tuple[str, str, str], dict[str, Row]]:
    """The measured rows by workload, dtype and case, and then by peer."""
    found: dict[tuple[str, str, str], dict[str, Row]] = defaultdict(dict)
    for row in rows:
        if "missing" not in row:
            found[race_of(row)][row["peer"]] = row
    return found


def wall(row: Row) -> float:
    return row["wall_us"]["median"]


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """Without the columns that are empty."""
    columns = [(title, "---", *cells) for title, *cells in zip(header, *lines) if any(cells)]
    return "".join(f"| {' | '.join(line)} |\n" for line in zip(*columns))


def _heading(results: Results) -> str:
    facts = ", ".join(f"{key} {value}" for key, value in results["environment"].items() if value)
    return f"{facts}\n\n"


def _missing(results: Results) -> str:
    reasons = set()
    for row in results["rows"]:
        if "missing" in row:
            what = f"{row['workload']} {row['dtype']}" if row["peer"] == "all" else row["peer"]
            reasons.add(f"- {what}: {row['missing']}\n")
    return "\nMissing:\n\n" + "".join(sorted(reasons)) if reasons else ""


def summary(results: Results) -> str:
    lines = []
    for key, peers in races(results["rows"]).items():
        ours = peers[OURS]
        others = {n: wall(r) / wall(ours) for n, r in peers.items() if not n.startswith(OURS)}
        others = {name: ratio for name, ratio in others.items() if name not in (READ, FLOOR)}
        closest = min(others, key=others.__getitem__, default=None)
        lines.append(
            [
                *key,
                f"{wall(ours):,.0f}",
                f"{others[TORCH]:.2f}×" if TORCH in others else "",
                f"{others[closest]:.2f}× ({closest})" if closest else "",
                *(f"{ours[share]:.0%}" if share in ours else "" for share in _SHARES),
                ", ".join(
                    f"{name.removeprefix(OURS + ' ')} {wall(row) / wall(ours) - 1:+.0%}"
                    for name, row in peers.items()
                    if name.startswith(OURS + " ")
                ),
            ]
        )
    header = ["Workload", "Dtype", "Case", "gradnorm, µs", "Over torch", "Over the closest peer"]
    table = _table([*header, *_SHARES.values(), "Time of variants"], lines)
    return _heading(results) + table + _missing(results)


def markdown(results: Results) -> str:
    def time(row: Row, key: str) -> str:
        spread = row.get(key)
        return (
            f"{spread['median']:,.0f} ± {(spread['q3'] - spread['q1']) / 2:,.0f}" if spread else ""
        )

    times = {"wall_us": "Wall, µs", "host_us": "Host, µs", "device_us": "Device, µs"}
    figures = {
        "wall_gb_s": ("GB/s by wall time", ",.1f"),
        "device_gb_s": ("GB/s by device time", ",.1f"),
        **{key: (title, ".0%") for key, title in _SHARES.items()},
        "launches": ("Launches", ","),
        "extra_bytes": ("Extra bytes", ","),
        "error": ("Error", ".1e"),
        "ending_us": ("Host after backward, µs", ","),
        "first_call_us": ("First call, µs", ","),
    }
    lines = [
        [*key, peer]
        + [time(row, name) for name in times]
        + [format(row[name], form) if name in row else "" for name, (_, form) in figures.items()]
        for key, peers in races(results["rows"]).items()
        for peer, row in peers.items()
    ]
    header = [
        "Workload",
        "Dtype",
        "Case",
        "Peer",
        *times.values(),
        *(h for h, _ in figures.values()),
    ]
    return (
        f"# Benchmark results\n\n{summary(results)}\n## Every figure\n\n"
        f"Times are medians ± half the interquartile range.\n\n{_table(header, lines)}"
    )


def save(results: Results, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results, ensure_ascii=False), "utf-8")
    (folder / "results.md").write_text(markdown(results), "utf-8")
