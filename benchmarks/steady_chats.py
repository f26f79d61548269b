"""Fine-tunes SmolLM2-135M for 300 steps on chats of varied length, under a memory limit.

The batch halfway through the run holds the file's longest chats. Exits 1 if the plan changes after its
trials, or if a rank exceeds the limit.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import runs

STEPS = 300
BATCH = 8


def with_longest_batch(chats: list[str]) -> list[str]:
    middle = STEPS // 2 * BATCH
    run = (chats * STEPS)[: STEPS * BATCH]
    run[middle : middle + BATCH] = sorted(chats, key=len)[-BATCH:]
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", type=Path, help="JSON lines, each with `messages`")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16")
    parser.add_argument("--lora", type=int, default=0, help="the rank; 0 trains in full")
    parser.add_argument("--memory-limit", type=int, default=2300, help="in MiB")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        chats = Path(folder) / "chats.jsonl"
        chats.write_text("".join(with_longest_batch(list(options.chats.open()))))
        settings: dict[str, object] = {
            "data.train": chats,
            "train.steps": STEPS,
            "train.batch": BATCH,
            "train.precision": options.precision,
            "parallel.memory_limit": f"{options.memory_limit}MiB",
        }
        if options.lora:
            settings["lora.rank"] = options.lora
        events = runs.train("chats", 2, Path(folder), settings)

    decisions = runs.of_kind(events, "plan")
    for event in decisions:
        print(f"after step {event['step']}: {runs.describe(event['plan'])} ({event['reason']})")
    steps = runs.of_kind(events, "step")
    tokens = [step["input_tokens"] for step in steps]
    seconds = [step["seconds"] for step in steps]
    peak = steps[-1]["peak_bytes"] / 2**20
    checks, changes = runs.later_decisions(events)
    print(
        f"steps of {min(tokens):,} to {max(tokens):,} tokens took {min(seconds):.2f} to {max(seconds):.2f} s"
    )
    print(f"{checks} further checks of the ranks, and {changes} changes of plan (goal 0)")
    print(f"peak {peak:,.0f} MiB, under a limit of {options.memory_limit:,}")
    sys.exit(0 if changes == 0 and peak <= options.memory_limit else 1)


if __name__ == "__main__":
    main()
