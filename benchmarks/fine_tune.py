"""Fine-tuning SmolLM2-135M on chats, in full and with LoRA: Braid against transformers and PEFT.

Run it through scripts/with-references. The peer is a script that takes a model's folder, the chats and the
flags below, and prints a line of JSON with each step's `seconds` and `losses`, and `peak_rank_mib`. Its
two fastest modes and Braid then run in turn, and the faster of the two counts in each round. All take the
chats in order, and the same steps are timed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

import runs
from huggingface_hub import snapshot_download

# Each with its number of ranks.
PEER_MODES = [
    (2, "--micro-batch 1"),
    (2, "--micro-batch 2"),
    (2, "--micro-batch 4 --flatten"),
    (1, "--micro-batch 1"),
    (1, "--micro-batch 8 --flatten"),
]


@dataclass
class Result:
    seconds: float  # Of a timed step, on average.
    mebibytes: float
    first_loss: float
    mode: str


@dataclass
class Comparison:
    options: argparse.Namespace
    model_folder: str
    rank: int  # LoRA's, or 0.

    def peer(self, ranks: int, flags: str, steps: int, untimed: int) -> Result:
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
        command += [self.options.peer, self.model_folder, self.options.chats, *flags.split()]
        command += [f"--steps={steps}", f"--lora={self.rank}", f"--dtype={self.options.precision}"]
        printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        found = json.loads(printed.splitlines()[-1])
        seconds = statistics.mean(found["seconds"][untimed:])
        return Result(seconds, found["peak_rank_mib"], found["losses"][0], f"{ranks} x {flags}")

    def braid(self, sequence: int = 1024) -> Result:
        settings: dict[str, object] = {
            "data.train": self.options.chats.resolve(),
            "model.sequence": sequence,
            "train.precision": self.options.precision,
            "train.steps": runs.SETTLING_STEPS + self.options.steps,
        }
        if self.rank:
            settings["lora"] = f"{{rank={self.rank}, alpha={2 * self.rank}, targets='all-linear'}}"
        with tempfile.TemporaryDirectory() as folder:
            steps = runs.of_kind(runs.train("chats", 2, Path(folder), settings), "step")
        seconds = statistics.mean(step["seconds"] for step in steps[runs.SETTLING_STEPS :])
        last = steps[-1]
        return Result(seconds, last["peak_bytes"] / 2**20, steps[0]["loss"], runs.describe(last["plan"]))

    def fastest_peer_modes(self) -> list[tuple[int, str]]:
        tried = {mode: self.peer(*mode, steps=3, untimed=1) for mode in PEER_MODES}
        for result in tried.values():
            show("tried", result)
        return sorted(tried, key=lambda mode: tried[mode].seconds)[:2]

    def run(self) -> None:
        print(f"\n{f'LoRA of rank {self.rank}' if self.rank else 'In full'}, in {self.options.precision}")
        modes = [(2, flags) for flags in self.options.mode] or self.fastest_peer_modes()
        steps = runs.SETTLING_STEPS + self.options.steps
        speeds, memories, longer = [], [], []
        for _ in range(self.options.rounds):
            peers = [
                show("peer", self.peer(ranks, flags, steps, runs.SETTLING_STEPS)) for ranks, flags in modes
            ]
            theirs = min(peers, key=lambda result: result.seconds)
            ours = show("Braid", self.braid())
            speeds.append(theirs.seconds / ours.seconds)
            memories.append(ours.mebibytes / theirs.mebibytes)
            if self.options.longer:
                longer.append(show("longer", self.braid(self.options.longer)).seconds / ours.seconds)
        print(f"Braid's speed over the peer's: {runs.median_and_range(speeds, '.2f')}")
        print(f"Its largest rank's memory over the peer's: {runs.median_and_range(memories, '.2f')}")
        if longer:
            ratios = runs.median_and_range(longer, ".2f")
            print(f"Its time at sequence {self.options.longer:,} over that at 1,024: {ratios}")


def show(name: str, result: Result) -> Result:
    figures = f"{result.seconds:6.2f} s {result.mebibytes:7,.0f} MiB  first loss {result.first_loss:.4f}"
    print(f"{name:>10} {figures}  {result.mode}", flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="the peer's script")
    parser.add_argument("chats", type=Path, help="JSON lines, each with `messages`")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16")
    parser.add_argument("--lora", type=int, nargs="+", default=[0, 16], help="ranks; 0 trains in full")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--mode", action="append", default=[], help="the peer's flags on two ranks, instead of a search"
    )
    parser.add_argument(
        "--longer", type=int, metavar="SEQUENCE", help="also time Braid with this model.sequence"
    )
    parser.add_argument("--steps", type=int, default=6, help="timed steps in each run")
    options = parser.parse_args()
    name = tomllib.loads(runs.job_file("chats").read_text())["model"]["from"]
    folder = snapshot_download(name, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*")
    for rank in options.lora:
        Comparison(options, folder, rank).run()


if __name__ == "__main__":
    main()
