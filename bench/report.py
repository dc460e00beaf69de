"""Turns results into lines of progress, a summary table and a chart."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from bench.harness import Result

# The rows of the README's chart, by the groups that they show.
HEADLINES = {
    "Mamba model, prefill": "Mamba, prefill, against transformers",
    "Mamba model, training step": "Mamba, training step",
    "Mamba-2 model, prefill": "Mamba-2, prefill",
    "FSDP2 example, a step on 2 ranks": "FSDP2 step, against Gloo",
    "advantages of an RL batch": "RL advantages, against a torch loop",
    "gcd, contiguous": "gcd, against torch",
    "cumsum": "cumsum, against torch and NumPy",
    "cumprod": "cumprod",
    "cummax": "cummax",
    "logcumsumexp": "logcumsumexp",
    "linear_scan, against numba": "linear_scan, against numba",
    "all-reduce, 2 ranks, beside Gloo": "all-reduce, against Gloo",
    "all-reduce, 2 ranks, beside MPI": "all-reduce, against the best MPI",
}


def describe(result: Result) -> str:
    copy = f", {result.seconds / result.copy_seconds:.2f} copies" if result.copy_seconds else ""
    note = f", {result.note}" if result.note else ""
    return (
        f"{result.group}: {result.case}: {result.seconds * 1e6:.1f} us, "
        f"{result.speedup:.2f}x {result.best_peer}{copy}{note}"
    )


def _by_group(results: Sequence[Result]) -> dict[str, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[result.group].append(result)
    return groups


def summary(results: Sequence[Result]) -> str:
    """A Markdown table of speed-ups over the best peer."""
    lines = ["| Group | Cases | Geometric mean | Best | Worst | Worst case |", "|---" * 6 + "|"]
    for group, members in _by_group(results).items():
        speedups = [result.speedup for result in members]
        worst = min(members, key=lambda result: result.speedup)
        lines.append(
            f"| {group} | {len(members)} | {statistics.geometric_mean(speedups):.2f}x "
            f"| {max(speedups):.2f}x | {worst.speedup:.2f}x | {worst.case} ({worst.best_peer}) |"
        )
    return "\n".join(lines)


def draw_charts(results: Sequence[Result], title: str, folder: Path) -> None:
    """Draws chart.png with every group, and headlines.png with the README's."""
    groups = _by_group([result for result in results if result.rival])
    headlines = {label: groups[group] for group, label in HEADLINES.items() if group in groups}
    for name, rows in {"chart.png": groups, "headlines.png": headlines}.items():
        if rows:
            _draw_chart(rows, title, folder / name)


def _draw_chart(groups: dict[str, list[Result]], title: str, path: Path) -> None:
    """Every case is a dot, so the worst is as visible as the best."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("The chart is left out: it needs matplotlib")
        return

    figure = Figure(figsize=(9, 1.3 + 0.27 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for row, members in enumerate(groups.values()):
        speedups = [result.speedup for result in members]
        colours = ["tab:red" if speedup < 1 else "tab:blue" for speedup in speedups]
        axes.scatter(speedups, [row] * len(speedups), s=16, c=colours, alpha=0.5, linewidths=0)
        mean = statistics.geometric_mean(speedups)
        axes.scatter([mean], [row], marker="|", s=170, c="black")
        axes.text(1.01, row, f"{min(speedups):.1f} / {mean:.1f}", va="center", size=8,
                  transform=axes.get_yaxis_transform())  # fmt: skip
    axes.text(1.01, 1.005, "worst / mean", size=8, transform=axes.transAxes)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_yticks(range(len(groups)), list(groups), size=8)
    axes.set(xscale="log", ylim=(len(groups) - 0.5, -0.5))
    axes.set_xlabel("times as fast as the best peer (dots: cases; bar: geometric mean)")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.grid(axis="x", alpha=0.3)
    figure.suptitle(title, size=9)
    figure.savefig(path, dpi=110)
