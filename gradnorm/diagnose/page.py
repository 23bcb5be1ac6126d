"""A history as one HTML page that needs no network."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from html import escape
from typing import Any

import plotly.graph_objects as go
import torch
from plotly.subplots import make_subplots
from torch import Tensor

from .finding import Finding
from .history import History
from .layers import layer_of
from .ledger import first_damage
from .trouble import USUAL_STEPS, logs_of, median

_MOST_ROWS = 300  # of the heat map, which has to fit on a screen
_MOST_POINTS = 4000  # of a line
_DECADES = 2  # at which its colours saturate
_BLUE, _RED, _GREY = "#2166ac", "#b2182b", "#777"
_YELLOW, _GREEN = "#f5c400", "#35a06b"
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
#findings td {{ vertical-align: top; padding: 0.3em 1.5em 0.3em 0; }}
#findings td:nth-child(-n+2) {{ white-space: nowrap; }}
#advice {{ font-weight: 600; }}
small {{ color: #666; }}
</style>
</head>
<body>
<main>
<h1>{title}</h1>
<small>{scope}</small>
<p id="finding">{summary}</p>
{advice}
{suspects}
{figure}
{findings}
</main>
</body>
</html>
"""


def _label(name: str) -> str:
    """Plotly reads tags in its labels."""
    return escape(name, quote=False)


def _layer_rows(history: History) -> dict[str, list[int]]:
    """Return each row of the heat map with its columns. Among very many, neighbours share one."""
    columns: dict[str, list[int]] = {}
    for column, name in enumerate(history.names):
        columns.setdefault(layer_of(name), []).append(column)
    layers, size = list(columns), math.ceil(len(columns) / _MOST_ROWS)
    rows = {}
    for start in range(0, len(layers), size):
        shared = layers[start : start + size]
        label = shared[0] + (f" and {len(shared) - 1} more" if shared[1:] else "")
        rows[label] = [column for layer in shared for column in columns[layer]]
    return rows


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


def _heat_traces(history: History, start: int, domain: tuple[float, float]) -> list[Any]:
    labels = _layer_rows(history)

    def by_layer(values: Tensor, reduce: Callable[..., Tensor]) -> Tensor:
        return torch.stack([reduce(values[:, columns], dim=1) for columns in labels.values()], 1)

    norms = by_layer(
        history.norms.double(), partial(torch.linalg.vector_norm, ord=history.norm_type)
    )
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
            "y": sum(domain) / 2,
            "len": domain[1] - domain[0],
            "thickness": 12,
        },
        hovertemplate="%{y}<br>step %{x}: %{customdata:.3g}× its usual norm<extra></extra>",
        **axes,
    )
    is_zero = history.norms == 0
    is_missing = is_zero & history.norms.signbit()
    lost = is_missing & ((~is_missing).cumsum(0) > 0)  # a layer that was always frozen stays blank
    marks = {
        "a gradient is all zeros": (by_layer(is_zero & ~is_missing, torch.any), _GREEN),
        "a gradient is missing": (by_layer(lost, torch.any), _YELLOW),
        "NaN or inf": (~norms.isfinite(), "black"),
    }
    return [heat] + [
        go.Heatmap(
            z=torch.where(chosen, 1.0, math.nan).T.numpy(),
            colorscale=[colour, colour],
            showscale=False,
            hovertemplate=f"%{{y}}<br>step %{{x}}: {name}<extra></extra>",
            **axes,
        )
        for name, (chosen, colour) in marks.items()
        if chosen.any()
    ]


def _line(history: History, values: Tensor, name: str) -> Any:
    shown = values.where(values.isfinite(), math.nan).numpy()
    return go.Scatter(
        x=history.steps.numpy(),
        y=shown,
        name=name,
        mode="lines",
        line_color=_BLUE,
        showlegend=False,
    )


def _loss_traces(history: History) -> list[Any]:
    broken = history.steps[history.has_loss & ~history.loss.isfinite()]
    top = float(history.loss.nan_to_num(0, 0, 0).max())
    marks = go.Scatter(
        x=broken.numpy(),
        y=[top] * len(broken),
        name="NaN or inf",
        mode="markers",
        marker={"symbol": "x", "color": "black", "size": 8},
        hoverinfo="x+name",
        showlegend=False,
    )
    return [_line(history, history.loss, "loss"), marks]


def _pass_traces(history: History, found: list[Finding]) -> list[Any]:
    """Return a dot for each pass, in red for those that a finding names."""
    ranks, indices, norms = history.pass_ranks, history.pass_indices, history.pass_norms
    steps, is_named = history.steps[:, None].expand_as(ranks), torch.zeros_like(ranks).bool()
    for each in found:
        if each.rank is not None:
            end = each.last_step if each.kind == "rank" else each.step
            chosen = (ranks == each.rank) & (steps >= each.step) & (steps <= end)
            is_named |= (
                chosen if each.micro_batch is None else chosen & (indices == each.micro_batch)
            )
    is_finite, traces = norms.isfinite(), []
    heights = norms.where(is_finite, 2 * float(norms.nan_to_num(0, 0).max()) or 1)
    details = torch.stack([ranks, indices, norms, history.pass_losses], 2)
    for chosen, marker in (
        (is_finite & ~is_named, {"color": _BLUE, "size": 3}),
        (~is_finite & ~is_named, {"color": "black", "size": 6, "symbol": "x"}),
        (is_finite & is_named, {"color": _RED, "size": 9}),
        (~is_finite & is_named, {"color": _RED, "size": 11, "symbol": "x"}),
    ):
        chosen = chosen & (ranks >= 0)
        traces.append(
            go.Scatter(
                x=steps[chosen].numpy(),
                y=heights[chosen].numpy(),
                customdata=details[chosen].numpy(),
                mode="markers",
                marker=marker,
                showlegend=False,
                hovertemplate="step %{x}, rank %{customdata[0]}, micro-batch %{customdata[1]}<br>"
                "norm %{customdata[2]:.3g}, loss %{customdata[3]:.3g}<extra></extra>",
            )
        )
    return traces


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


def _figure(history: History, lines: History, found: list[Finding], finding: Finding | None) -> Any:
    start = int((history.steps < finding.step).sum()) if finding else 0
    suspects = [name for name in finding.suspects if name in history.names] if finding else []
    below: list[tuple[str, list[Any], str]] = []  # each further chart's title, traces and scale
    if lines.has_loss.any():
        is_wide = lines.loss.nan_to_num(1).min() > 0 and logs_of(lines.loss).nan_to_num(0).max() > 3
        below.append(("Loss", _loss_traces(lines), "log" if is_wide else "linear"))
    if lines.rate.isfinite().any():
        below.append(("Learning rate", [_line(lines, lines.rate, "rate")], "linear"))
    for title, values in (
        ("One step's update over the weights", lines.update_ratio),
        ("Norm of the weights", lines.weight_norm),
    ):
        if values.isfinite().any():
            trace = _line(lines, values, title).update(
                connectgaps=True, mode="lines+markers", marker_size=3
            )
            below.append((title, [trace], "log" if (values > 0).any() else "linear"))
    if history.pass_norms.shape[1]:
        title = "Each backward pass's norm (red: named in a finding; ×: NaN or inf)"
        below.append((title, _pass_traces(history, found), "log"))
    if suspects and (history.norms[start:, history.names.index(suspects[0])] > 0).any():
        title = "Each suspect's norm over its usual one"
        below.append((title, _suspect_traces(history, start, suspects), "log"))
    layers = len(set(map(layer_of, history.names)))
    heights = [140, min(600, max(120, 17 * layers)), *[110] * len(below)]
    titles = [
        "Total norm before clipping",
        "Each layer's norm over its usual one "
        "(yellow: a gradient is missing; green: one is all zeros; black: NaN or inf)",
        *(title for title, _, _ in below),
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
    figure.add_traces(_norm_traces(lines), rows=1, cols=1)
    domain = figure.layout.yaxis2.domain
    figure.add_traces(_heat_traces(history, start, domain), rows=2, cols=1)
    figure.update_yaxes(type="log", tickformat=".3~g", nticks=4, row=1)
    figure.update_yaxes(type="category", autorange="reversed", showgrid=False, row=2)
    for row, (title, traces, scale) in enumerate(below, 3):
        if title == "Learning rate":  # plotly would draw a constant one at 0, between -1 and 1
            highest = float(lines.rate.nan_to_num(0, 0).max()) or 1
            figure.update_yaxes(range=[0, 1.15 * highest], row=row)
        figure.add_traces(traces, rows=row, cols=1)
        figure.update_yaxes(type=scale, tickformat=".3~g", nticks=4, row=row)
    line = {"color": _RED, "dash": "dot", "width": 1.5}
    marks = [
        {"type": "line", "x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1, "line": line}
        for x in (each.step - 0.5 for each in found[:_MOST_ROWS])
    ]
    ends = [int(lines.steps[0]) - 1, int(lines.steps[-1]) + 1]
    figure.update_xaxes(showticklabels=True, tickformat="d", range=ends)
    figure.update_xaxes(title_text="step", row=len(heights))
    figure.update_annotations(x=0, xanchor="left", font_size=14)
    legend = {"orientation": "h", "font_size": 12}
    return figure.update_layout(
        template="plotly_white",
        shapes=[each | {"opacity": 1} for each in marks],
        height=height + 150,
        margin={"t": 60, "b": 90, "l": 10, "r": 10},
        legend={"x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom", **legend},
        legend2={"x": 0, "y": -50 / height, "yanchor": "top", **legend},
    )


def _table(name: str, titles: list[str], rows: list[list[str]]) -> str:
    """The cells are HTML."""
    head = "".join(f"<th>{title}</th>" for title in titles)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<table id="{name}"><tr>{head}</tr>{body}</table>' if rows else ""


def _thinned(lines: History) -> History:
    """Of each stretch of steps, keep the largest norm, a skip, and a sample of the weights."""
    if (stretch := len(lines.steps) // _MOST_POINTS + 1) == 1:
        return lines
    scores = [lines.total_norm.nan_to_num(0, 0), lines.skipped, lines.weight_norm.isfinite()]
    padded = torch.nn.functional.pad(
        torch.stack(scores), (0, -len(lines.steps) % stretch), value=-1
    )
    best = padded.view(len(scores), -1, stretch).argmax(2)
    rows = (best + stretch * torch.arange(best.shape[1], device="cpu")).unique()
    by_step = {
        k: v for k, v in vars(lines).items() if getattr(v, "shape", ())[:1] == lines.steps.shape
    }
    return replace(lines, **{name: each[rows] for name, each in by_step.items()})


def page(history: History, lines: History, found: list[Finding], otherwise: str) -> str:
    """Draw a run. `lines` has all its steps, and `history` those with each name's norm."""
    finding = first_damage(found)
    suspects = [
        [f"<code>{escape(name)}</code>", escape(why)]
        for name, why in (zip(finding.suspects, finding.evidence) if finding else ())
    ]
    listed = [
        [
            str(x.step),
            f"{x.kind}, {'fact' if x.certain else 'hint'}",
            *map(escape, (x.summary, x.advice)),
        ]
        for x in found
    ]
    figure = _figure(history, _thinned(lines), found, finding).to_html(
        full_html=False,
        include_plotlyjs=True,
        div_id="figure",
        config={"displaylogo": False, "showSendToCloud": False},
    )
    others = (
        f' <a href="#findings">{len(found)} findings</a> are listed below.' if found[1:] else ""
    )
    return _PAGE.format(
        title=f"Trouble began at step {finding.step}" if finding else "No trouble found",
        scope=lines.describe(len(history.names)) + others,
        summary=escape(finding.summary if finding else otherwise),
        advice=f'<p id="advice">{escape(finding.advice)}</p>' if finding else "",
        suspects=_table("suspects", ["Suspect", "Evidence"], suspects),
        figure=figure,
        findings=_table("findings", ["Step", "Kind", "Finding", "Advice"], listed),
    )
