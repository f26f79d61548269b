"""A mixture of experts against a dense model of the same active size, on Shakespeare's bytes.

Both train on the same batches with the same schedule. Exits 1 unless, for every seed, the mixture has the
lower validation loss, and none of its experts has over twice an even share in any of the last 100 steps.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import runs

ACTIVE, WIDTH = 2, 128
MODELS = {
    "dense": {"model.family": "llama", "model.mlp": ACTIVE * WIDTH},
    "experts": {"model.family": "mixtral", "model.mlp": WIDTH, "model.active_experts": ACTIVE},
}
MOST_LOAD = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="shakespeare.txt")
    parser.add_argument("--steps", type=runs.count, default=1000)
    parser.add_argument("--seeds", type=runs.count, default=3)
    parser.add_argument("--balance-loss", type=float, help="default: the family's")
    options = parser.parse_args()
    common = {
        "data.train": options.text.resolve(),
        "train.steps": options.steps,
        "train.eval_every": options.steps,
    }
    if options.balance_loss is not None:
        MODELS["experts"]["model.balance_loss"] = options.balance_loss

    print("| Seed | Dense | Experts | Highest load | Lowest load |\n" + "| --- " * 5 + "|")
    is_met = True
    for seed in range(options.seeds):
        events = {}
        for name, model in MODELS.items():
            with tempfile.TemporaryDirectory() as folder:
                events[name] = runs.train(
                    "shakespeare", 2, Path(folder), common | model | {"train.seed": seed}
                )
        dense, sparse = (runs.of_kind(events[name], "eval")[-1]["loss"] for name in MODELS)
        last = runs.of_kind(events["experts"], "step")[-100:]
        most = max(step["max_expert_load"] for step in last)
        least = min(step["min_expert_load"] for step in last)
        print(f"| {seed} | {dense:.4f} | {sparse:.4f} | {most:.2f} | {least:.2f} |", flush=True)
        is_met = is_met and sparse < dense and most <= MOST_LOAD
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()
