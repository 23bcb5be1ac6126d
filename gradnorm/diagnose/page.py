"""A history as one HTML page that needs no network."""

import math
from html import escape
from typing import Any

import plotly.graph_objects as go
import torch
from plotly.subplots import make_subplots
from torch import Tensor

from .explain import Finding
from .history import History
from .layers import layer_of
from .trouble import USUAL_STEPS, logs_of, median

_MOST_ROWS = 300  # of the heat map, which has to fit on a screen
_DECADES = 2  # at which its colours saturate
_BLUE, _RED, _GREY = "#2166ac", "#b2182b", "#777"
_SUSPECT_COLOURS = [_RED, "#e08214", "#542788", "#1b7837", _GREY]
_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>gradnorm: {title}</title>
<link rel="icon" href="data:,">
<style>
body {{ font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff; }}
main {{ max-width: 1150px; margin: 1.5em auto; padding: 0 1em; }}
h1 {{ font-size: 1.5em; margin: 0; }}
table {{ border-collapse: collapse; }}
th, td {{ text-align: left; padding: 0.15em 2em 0.15em 0; border-bottom: 1px solid #ddd; }}
code {{ overflow-wrap: anywhere; }}
small {{ color: #666; }}
</style>
</head>
<body>
<main>
<h1>{title}</h1>
<small>{scope}</small>
<p id="finding">{summary}</p>
{suspects}
{figure}
</main>
</body>
</html>
"""


def _label(name: str) -> str:
    """Plotly reads tags in its labels."""
    return escape(name, quote=False)


def _layer_norms(history: History) -> tuple[list[str], Tensor]:
    """The rows of the heat map. Among very many layers, neighbours share one."""
    columns: dict[str, list[int]] = {}
    for column, name in enumerate(history.names):
        columns.setdefault(layer_of(name), []).append(column)
    layers, size = list(columns), math.ceil(len(columns) / _MOST_ROWS)
    labels, norms = [], []
    for start in range(0, len(layers), size):
        shared = layers[start : start + size]
        labels.append(shared[0] + (f" and {len(shared) - 1} more" if shared[1:] else ""))
        members = history.norms[:, [column for layer in shared for column in columns[layer]]]
        norms.append(torch.linalg.vector_norm(members.double(), history.norm_type, dim=1))
    return labels, torch.stack(norms, 1)


def _ratios(norms: Tensor, start: int) -> Tensor:
    """To the usual norm before row `start` or, where there is none, to that of all steps."""
    logs = logs_of(norms)
    usual = median(logs)
    if start:
        before = median(logs[max(0, start - 2 * USUAL_STEPS) : start])
        usual = before.where(before.isfinite(), usual)
    return (logs - usual).exp().float()


def _norm_traces(history: History) -> list[Any]:
    steps, finite = history.steps, history.total_norm.isfinite()
    shown = history.total_norm.where(finite, math.nan)
    limits = history.max_norm.where(history.max_norm.isfinite(), math.nan)
    traces = [
        go.Scatter(x=steps.numpy(), y=shown.numpy(), name="norm", line_color=_BLUE, mode="lines"),
        go.Scatter(
            x=steps.numpy(),
            y=limits.numpy(),
            name="threshold",
            mode="lines",
            line={"color": _GREY, "dash": "dash", "width": 1},
        ),
    ]
    heights = shown.nan_to_num(2 * float(shown.nan_to_num(0).max()) or 1)
    marks = {
        "skipped, NaN or inf": (history.skipped & ~finite, "x"),
        "skipped": (history.skipped & finite, "circle-open"),
        "NaN or inf, not skipped": (~history.skipped & ~finite, "diamond"),
    }
    return traces + [
        go.Scatter(
            x=steps[chosen].numpy(),
            y=heights[chosen].numpy(),
            name=name,
            mode="markers",
            marker={"symbol": symbol, "color": "black", "size": 8},
            hoverinfo="x+name",
        )
        for name, (chosen, symbol) in marks.items()
        if chosen.any()
    ]


def _heat_traces(history: History, start: int, middle: float) -> list[Any]:
    labels, norms = _layer_norms(history)
    axes = {"x": history.steps.numpy(), "y": list(map(_label, labels)), "hoverongaps": False}
    decades = list(range(-_DECADES, _DECADES + 1))
    heat = go.Heatmap(
        z=(ratios := _ratios(norms, start).T).log10().numpy(),
        customdata=ratios.numpy(),
        zmin=-_DECADES,
        zmax=_DECADES,
        colorscale="RdBu_r",
        colorbar={
            "tickvals": decades,
            "ticktext": [f"{10.0**decade:g}×" for decade in decades],
            "y": middle,
            "len": 0.3,
            "thickness": 12,
        },
        hovertemplate="%{y}<br>step %{x}: %{customdata:.3g}× its usual norm<extra></extra>",
        **axes,
    )
    if norms.isfinite().all():
        return [heat]
    black = go.Heatmap(
        z=torch.where(norms.isfinite(), math.nan, 1.0).float().T.numpy(),
        colorscale=["black", "black"],
        showscale=False,
        hovertemplate="%{y}<br>step %{x}: NaN or inf<extra></extra>",
        **axes,
    )
    return [heat, black]


def _suspect_traces(history: History, start: int, suspects: list[str]) -> list[Any]:
    ratios = _ratios(history.norms[:, [history.names.index(name) for name in suspects]], start)
    return [
        go.Scatter(
            x=history.steps.numpy(),
            y=series.numpy(),
            name=_label(name),
            mode="lines",
            line={"color": colour, "width": 2.5 if name == suspects[0] else 1},
            legend="legend2",
            hoverlabel_namelength=-1,
        )
        for name, series, colour in zip(suspects, ratios.T, _SUSPECT_COLOURS)
    ]


def _figure(history: History, finding: Finding | None) -> Any:
    start = int((history.steps < finding.step).sum()) if finding else 0
    suspects = finding.suspects if finding else []
    layers = len(set(map(layer_of, history.names)))
    heights = [170, min(600, max(120, 17 * layers)), *[170] * bool(suspects)]
    titles = [
        "Total norm before clipping",
        "Each layer's norm over its usual one (black: NaN or inf)",
        "Each suspect's norm over its usual one",
    ]
    gap = 55
    height = sum(heights) + gap * (len(heights) - 1)
    figure = make_subplots(
        len(heights),
        shared_xaxes=True,
        row_heights=heights,
        vertical_spacing=gap / height,
        subplot_titles=titles,
    )
    figure.add_traces(_norm_traces(history), rows=1, cols=1)
    middle = sum(figure.layout.yaxis2.domain) / 2
    figure.add_traces(_heat_traces(history, start, middle), rows=2, cols=1)
    figure.update_yaxes(type="log", tickformat=".3~g", nticks=4, row=1)
    figure.update_yaxes(type="category", autorange="reversed", showgrid=False, row=2)
    if suspects:
        figure.add_traces(_suspect_traces(history, start, suspects), rows=3, cols=1)
        figure.update_yaxes(type="log", tickformat=".3~g", nticks=5, row=3)
    if finding:
        line = {"color": _RED, "dash": "dot", "width": 1.5}
        figure.add_vline(finding.step - 0.5, line=line, opacity=1)
    figure.update_xaxes(showticklabels=True, tickformat="d")
    figure.update_xaxes(title_text="step", row=len(heights))
    figure.update_annotations(x=0, xanchor="left", font_size=14)
    legend = {"orientation": "h", "font_size": 12}
    return figure.update_layout(
        template="plotly_white",
        height=height + 150,
        margin={"t": 60, "b": 90, "l": 10, "r": 10},
        legend={"x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom", **legend},
        legend2={"x": 0, "y": -50 / height, "yanchor": "top", **legend},
    )


def page(history: History, finding: Finding | None, summary: str) -> str:
    """The history must have a step."""
    rows = "".join(
        f"<tr><td><code>{escape(name)}</code></td><td>{escape(why)}</td></tr>"
        for name, why in (zip(finding.suspects, finding.evidence) if finding else ())
    )
    table = f'<table id="suspects"><tr><th>Suspect</th><th>Evidence</th></tr>{rows}</table>'
    figure = _figure(history, finding).to_html(
        full_html=False,
        include_plotlyjs=True,
        div_id="figure",
        config={"displaylogo": False, "showSendToCloud": False},
    )
    return _PAGE.format(
        title=f"Trouble began at step {finding.step}" if finding else "No trouble found",
        scope=history.describe(),
        summary=escape(summary),
        suspects=table if rows else "",
        figure=figure,
    )
