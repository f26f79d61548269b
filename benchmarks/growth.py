"""How a whole run's time and memory grow with ten times the steps, the corpus or the layers."""

import random
import tempfile
import time
from pathlib import Path

import runs

# So small that whatever grows with the run, and not with its arithmetic, stands out.
BASE: dict[str, object] = {
    "model.layers": 2,
    "model.hidden": 32,
    "model.sequence": 32,
    "train.steps": 1000,
    "train.eval_samples": 64,
}


def measure(folder: Path, corpus_bytes: int, changes: dict[str, object]) -> tuple[float, int]:
    """Its seconds from launch to exit, and its largest rank's peak."""
    corpus = folder / "corpus.txt"
    corpus.write_bytes(random.Random(0).randbytes(corpus_bytes // 2).hex().encode())
    settings = BASE | {"data.train": corpus} | changes
    start = time.perf_counter()
    events = runs.train("shakespeare", 2, folder, settings)
    return time.perf_counter() - start, runs.of_kind(events, "step")[-1]["peak_bytes"]


def main() -> None:
    cases: dict[str, tuple[int, dict[str, object]]] = {
        "1,000 steps, 10 MB, 2 layers": (10**7, {}),
        "10,000 steps": (10**7, {"train.steps": 10_000}),
        "100 MB": (10**8, {}),
        "20 layers": (10**7, {"model.layers": 20}),
    }
    print("| Run | Seconds | Of the first's | Peak, MiB |\n" + "| --- " * 4 + "|")
    first = 0.0
    for title, case in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            seconds, peak = measure(Path(folder), *case)
        first = first or seconds
        print(f"| {title} | {seconds:.1f} | {seconds / first:.1f} | {peak / 2**20:.1f} |", flush=True)


if __name__ == "__main__":
    main()
