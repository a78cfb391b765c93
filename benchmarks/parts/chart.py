"""Draws the throughput table."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.harness.results import Results
from benchmarks.parts.contest import OURS, lead, peer_rows, row_name

_COLOURS = {OURS: "#0b6e99", "llama.cpp": "#9aa5ad", "OpenVINO GenAI": "#d9a441"}
_BAR = 0.27


def draw_chart(rates: Results, widths: list[int], model: str, path: Path) -> None:
    figure = Figure(figsize=(3.1 * len(widths) + 0.4, 3.3), layout="constrained")
    panels = figure.subplots(1, len(widths), sharey=True, squeeze=False)[0]
    places = range(len(rates.columns))
    for bits, panel in zip(widths, panels, strict=True):
        for offset, (system, colour) in enumerate(_COLOURS.items(), start=-1):
            rows = [row for row in (row_name(bits, OURS), *peer_rows(rates, bits)) if system in row]
            heights = [max(rates.median(row, column) for row in rows) for column in rates.columns]
            bars = panel.bar([p + offset * _BAR for p in places], heights, _BAR, color=colour, label=system)
            if system == OURS:
                panel.bar_label(bars, [f"{lead(rates, bits, c):.2f}x" for c in rates.columns], color=colour)
        panel.set_xticks(places, rates.columns)
        panel.set_title(f"{bits}-bit weights", fontsize="medium")
        panel.spines[["top", "right"]].set_visible(False)
        panel.margins(y=0.1)
    panels[0].set_ylabel("output tokens a second")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"{Path(model).name}: throughput, and the lead over the faster peer")
    # Text stays text, and the file changes only when the figures do.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tokenwire"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
