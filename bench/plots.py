"""Results as PNG plots."""

from pathlib import Path

from matplotlib.figure import Figure

from .bandwidth import READ
from .peers import OURS
from .report import Results, races, wall
from .timing import Row

_SWEEPS = {
    "counts": ("tensors", "Tensors of 16 elements"),
    "sizes": ("bytes", "Bytes, in 64 tensors"),
}


def _figure(results: Results, title: str, height: float) -> Figure:
    environment = results["environment"]
    hardware = environment["gpu"] or f"{environment['cpu']}, {environment['threads']} threads"
    figure = Figure(figsize=(10, height), layout="constrained")
    figure.suptitle(f"{title}\n{hardware}, torch {environment['torch']}")
    return figure


def _ratios(peers: dict[str, Row]) -> list[float]:
    others = (row for name, row in peers.items() if name != READ and not name.startswith(OURS))
    return [wall(row) / wall(peers[OURS]) for row in others]


def _speedups(results: Results, rows: list[dict]) -> Figure:
    found = races(rows)
    workloads = list(dict.fromkeys(workload for workload, _, _ in found))
    dtypes = list(dict.fromkeys(dtype for _, dtype, _ in found))
    figure = _figure(
        results,
        "Times as fast as the closest peer, by wall time",
        1.6 + 0.55 * len(workloads),
    )
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, (case, title) in zip(
        panels, {"no clip": "No clipping needed", "clip": "Clipping"}.items()
    ):
        for row, dtype in enumerate(dtypes):
            raced = {
                at: found[key]
                for at, w in enumerate(workloads)
                if (key := (w, dtype, case)) in found
            }
            places = [at + (row - (len(dtypes) - 1) / 2) * 0.27 for at in raced]
            ratios = [min(_ratios(peers)) for peers in raced.values()]
            axes.bar_label(
                axes.barh(places, ratios, 0.27, label=dtype), fmt="%.1f×", padding=2, fontsize=8
            )
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=title, yticks=range(len(workloads)), yticklabels=workloads)
        axes.margins(x=0.1)
    panels[0].invert_yaxis()
    panels[1].legend()
    return figure


def _sweep(results: Results, rows: list[dict], key: str, label: str) -> Figure:
    figure = _figure(results, "Wall time of one call", 4.2)
    panels = figure.subplots(1, 2, sharey=True)
    for axes, case in zip(panels, ("no clip", "clip")):
        timed = [row for row in rows if row["case"] == case and "missing" not in row]
        for peer in dict.fromkeys(row["peer"] for row in timed):
            points = [(row[key], wall(row)) for row in timed if row["peer"] == peer]
            axes.loglog(*zip(*points), "o-" if peer.startswith(OURS) else ".--", label=peer)
        axes.set(title=case, xlabel=label)
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("µs")
    panels[0].legend()
    return figure


def save(results: Results, folder: Path) -> None:
    for suite in ("models", *_SWEEPS):
        rows = [row for row in results["rows"] if row["suite"] == suite]
        if races(rows):
            figure = (
                _sweep(results, rows, *_SWEEPS[suite])
                if suite in _SWEEPS
                else _speedups(results, rows)
            )
            figure.savefig(folder / f"{suite}.png", dpi=100)
