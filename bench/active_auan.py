"""AUAN on Office-31, from the kept embeddings: python -m bench.active_auan DATA [--model resnet50]

The same experiment as `uota auan`, with a CLIP tower in fp32. Exits with 1 if a target is missed.
"""

import argparse
import sys
from pathlib import Path

from bench.devdata import embedded
from uota_fast.active import experiment, results

DOMAINS = ("amazon", "dslr", "webcam")
TARGETS = {"resnet50": 81.18, "ViT-B-32": 93.0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="ViT-B-32")
    parser.add_argument("--seeds", type=int, default=3, help="of cntge and random")
    parser.add_argument("--other-seeds", type=int, default=1, help="of the other variants")
    parser.add_argument("--out", type=Path, default=Path("experiments"))
    options = parser.parse_args()

    domains = {name: embedded(options.data, f"office31/{name}", options.model)[1:] for name in DOMAINS}
    rows = []
    table = options.out / f"auan-{results.file_name(options.model)}.csv"
    for seed in range(options.seeds):
        plan = experiment.Plan(list(experiment.VARIANTS) if seed < options.other_seeds else ["cntge", "random"], [seed])
        for row in experiment.run_transfers(domains, plan):
            rows.append(row)
            results.write_rows(table, rows)
    results.draw_auan(rows, table.with_suffix(".svg"), f"AUAN on Office-31, frozen {options.model}")
    print(results.summary(rows), results.PAPER_NOTE, sep="\n\n")

    last = results.grouped(results.grouped(rows, "round")[plan.rounds], "variant")
    accuracy = {name: results.average(own, "accuracy") for name, own in last.items()}
    bars = {"the target": TARGETS.get(options.model), "random selection": accuracy["random"]}
    if missed := [name for name, bar in bars.items() if bar and accuracy["cntge"] < bar]:
        sys.exit(f"CNTGE is below {' and '.join(missed)}.")


if __name__ == "__main__":
    main()
