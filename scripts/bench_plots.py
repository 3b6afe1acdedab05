"""The plots of docs/benchmarks.md, drawn from what the benchmarks print."""

import re
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Table = list[list[str]]  # the header, then the rows


def tables_in(markdown: str) -> list[Table]:
    blocks = re.findall(r"(?:^\|.*\n?)+", markdown, re.MULTILINE)
    return [
        [
            [cell.strip() for cell in line[1:-1].split("|")]
            for line in block.splitlines()
            if "---" not in line
        ]
        for block in blocks
    ]


def number(cell: str) -> float:
    found = re.match(r"[\d,.]+", cell)
    return float(found[0].replace(",", "")) if found else np.nan


def panels(count: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def ratio_lines(axes: Axes, title: str, labels: list[str], lines: dict[str, list[str]]) -> None:
    for name, cells in lines.items():
        axes.plot(labels, list(map(number, cells)), marker="o", markersize=3, label=name)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(title=title, ylim=(0, None))


def lstm_ops(tables: list[Table], path: Path) -> None:
    figure, all_axes = panels(3)
    titles = ("forward, over nn.LSTM", "frozen, over ONNX Runtime", "training, over nn.LSTM")
    for axes, title, (header, *rows) in zip(all_axes, titles, tables, strict=False):
        labels = [cell.removeprefix("H=") for cell in header[1:]]
        ratio_lines(axes, title, labels, {f"B={row[0]}": row[1:] for row in rows})
        axes.set_xlabel("units")
    all_axes[0].set_ylabel("speed-up")
    all_axes[1].legend(ncols=2, fontsize="small")
    figure.savefig(path, dpi=100)


def parallel_nets(tables: list[Table], path: Path) -> None:
    (header, *rows), (figure, all_axes) = tables[-1], panels(2)
    for axes, phase in zip(all_axes, ("forward", "step"), strict=True):
        lines = {row[0].split(",")[0]: row[1:-1] for row in rows if row[0].endswith(phase)}
        ratio_lines(axes, f"{phase}, over the loop", header[1:-1], lines)
        axes.set_ylabel("speed-up")
        axes.legend()
    figure.savefig(path, dpi=100)


def fastloader(tables: list[Table], path: Path) -> None:
    (header, *rows), (figure, (axes,)) = tables[0], panels(1)
    rows = [row for row in rows if row[1] != "0"]
    names, stock = header[3:-1], header.index("torch")
    for k, name in enumerate(names):
        ratios = [number(row[3 + k]) / number(row[stock]) for row in rows]
        axes.bar(
            np.arange(len(rows)) + 0.8 * (k + 0.5) / len(names) - 0.4, ratios, 0.15, label=name
        )
    axes.set_xticks(range(len(rows)), [row[0].split(",")[0] for row in rows], fontsize="small")
    axes.set(title="with workers, over torch's loader", ylabel="speed-up")
    axes.legend()
    figure.savefig(path, dpi=100)


def losses(results: dict, path: Path) -> None:
    figure, (axes,) = panels(1)
    for form, style in (("ours", "-"), ("stock", "--")):
        curve = results[form]["losses"]
        window = min(20, len(curve))
        smooth = np.convolve(curve, np.ones(window) / window, "valid")
        tokens = np.arange(window, len(curve) + 1) * 32 * 64
        axes.plot(tokens / results[form]["tokens_per_s"], smooth, style, label=form)
    axes.set(xlabel="seconds", ylabel="training loss, nats per byte", title="the same steps")
    axes.legend()
    figure.savefig(path, dpi=100)


OF_TABLES = {"lstm-ops": lstm_ops, "parallel-nets": parallel_nets, "fastloader": fastloader}
