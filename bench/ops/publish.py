"""Writes docs/ops-speed.md and its plot from the stored results."""

import json
from pathlib import Path

from matplotlib.figure import Figure

from bench.ops.cases import ON_CPU, ON_GPU

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[2] / "docs" / "ops-speed.md"
INTRODUCTION = """# Speed of the fused ops

`pytest bench/ops -k sweep` writes this page. Times are the median wall time of forward plus backward, with gradients
for the views (`classify` has no backward). Eager and compile are `uota_fast.ops.reference`. Memory is the peak beyond
the inputs, gradients included. A ratio below 1 is a loss. [ops.md](ops.md) explains the results.

![Speed-up over the fastest peer](ops-speed.png)
"""


def _time(result):
    if "seconds" not in result:
        return f"failed ({result['problem']})"
    seconds = result["seconds"]
    return (
        f"{seconds * 1e6:.0f} µs"
        if seconds < 1e-3
        else f"{seconds * 1e3:.{2 if seconds < 1e-2 else 1 if seconds < 0.1 else 0}f} ms"
    )


def speed_ups(results):
    seconds = {name: result["seconds"] for name, result in results.items() if "seconds" in result}
    plain = {name: time / seconds["fused"] for name, time in seconds.items() if name != "fused" and "graph" not in name}
    found = plain | {"fastest": min(plain.values())}
    if {"fused + graph", "compile + graph"} <= seconds.keys():
        found["graphs"] = seconds["compile + graph"] / seconds["fused + graph"]
    return found


def _verdict(results):
    ratios, verdicts = speed_ups(results), []
    for against, target in results["fused"]["targets"].items():
        if against == "MiB":
            verdicts.append(f"{target} MiB: {'met' if results['fused']['MiB'] <= target else '**missed**'}")
        elif against in ratios:
            verdicts.append(f"{target}x {against}: {'met' if ratios[against] >= target else '**missed**'}")
    return ", ".join(verdicts)


def _row(case, results):
    ratios = speed_ups(results)
    others = [
        f"{name} {_time(result)}" for name, result in results.items() if name not in ("fused", "eager", "compile")
    ]
    cells = [
        case.split("-", 1)[1].replace("-", " "),
        *(_time(results[name]) for name in ("fused", "eager", "compile")),
        ", ".join(others),
        f"{ratios['fastest']:.2f}" + (f", graphs {ratios['graphs']:.2f}" if "graphs" in ratios else ""),
        " / ".join(f"{results[name].get('MiB', float('nan')):.1f}" for name in ("fused", "eager", "compile")),
        _verdict(results),
    ]
    return f"| {' | '.join(cells)} |"


def _plot(machines):
    heights = [len(machine["cases"]) + 4 for machine in machines]
    figure = Figure(figsize=(8, 0.22 * sum(heights)), layout="constrained")
    for (axes,), machine in zip(
        figure.subplots(len(machines), squeeze=False, height_ratios=heights), machines, strict=True
    ):
        names = [case.split("-", 1)[1].replace("-", " ") for case in machine["cases"]]
        ratios = [speed_ups(results)["fastest"] for results in machine["cases"].values()]
        bars = axes.barh(names, ratios, color=["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios])
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.margins(x=0.08, y=0.01)
        axes.invert_yaxis()
        axes.tick_params(labelsize=8)
        axes.set_title(machine["hardware"], fontsize=10)
        axes.set_xlabel("times as fast as the fastest peer, plain calls", fontsize=9)
    figure.savefig(PAGE.with_suffix(".png"), dpi=100)


def publish():
    machines, lines = [json.loads(file.read_text()) for file in sorted(RESULTS.glob("*.json"))], [INTRODUCTION]
    for machine in machines:
        cases = machine["cases"]
        machine["cases"] = {case: cases[case] for case in map(str, ON_GPU + ON_CPU) if case in cases}
        lines += [
            f"## {machine['hardware']}\n",
            ", ".join(f"{name} {version}" for name, version in sorted(machine["versions"].items())) + ".\n",
            "| Work | Fused | Eager | Compile | Others | Against the fastest | MiB: fused / eager / compile | Target |",
            "|---|--:|--:|--:|---|--:|--:|---|",
            *(_row(case, results) for case, results in machine["cases"].items()),
            "",
        ]
    PAGE.write_text("\n".join(lines))
    _plot(machines)


if __name__ == "__main__":
    publish()
