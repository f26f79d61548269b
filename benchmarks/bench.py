"""One workload, for Braid and its peers to train in turn."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import ceiling
import runs
from arithmetic import sample_flops


@dataclass
class Timing:
    rate: float  # Tokens or images a second.
    peak_bytes: int  # Of the largest rank.
    mode: str


class Peer:
    """PyTorch or DeepSpeed in one mode. It stays compiled and warm, and uses no core between its turns."""

    def __init__(self, bench: "Bench", mode: str) -> None:
        self.mode, self.tokens = mode, bench.tokens
        options = bench.options
        flags = f"--mode {mode} --ranks {options.ranks} --precision {options.precision}".split()
        command = [
            sys.executable,
            str(runs.HERE / "pytorch_baseline.py"),
            str(runs.job_file(options.workload)),
        ]
        self.process = subprocess.Popen(
            [*command, *flags], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.process.communicate()

    def time(self, steps: int) -> Timing:
        print(steps, file=self.process.stdin, flush=True)
        for line in self.process.stdout or []:
            if line.startswith('{"seconds"'):
                figures = json.loads(line)
                return Timing(self.tokens / figures["seconds"], figures["peak_bytes"], self.mode)
        raise SystemExit(f"the peer has failed in mode {self.mode}")


class Bench:
    def __init__(self, options: argparse.Namespace, settings: Mapping[str, object] | None = None) -> None:
        """`options` has the workload, precision, ranks and timed steps. `settings` change Braid's job."""
        self.options = options
        self.settings = dict(settings or {})
        job = runs.read_job(options.workload)
        self.model = job["model"]
        if job["train"]["batch"] % options.ranks != 0:
            raise SystemExit(f"{options.ranks} ranks cannot share the batch of {options.workload} equally")
        self.tokens = job["train"]["batch"] * self.model.get("sequence", 1)

    def ceilings(self) -> tuple[float, float]:
        """In tokens a second: by PyTorch's best product, and by the processor's instructions."""
        token_flops: float = sample_flops(self.model) / self.model.get("sequence", 1)
        limits = ceiling.measure(self.options.precision)
        return limits.product / token_flops, limits.instructions / token_flops

    def fastest(self, modes: list[str]) -> Peer:
        """Tries each mode briefly. It compares their shares of the ceiling, as the machine's speed drifts."""
        best: tuple[float, Peer] | None = None
        for mode in modes:
            peer = Peer(self, mode)
            share = peer.time(self.options.steps).rate / self.ceilings()[0]
            print(f"{share:5.0%} of the ceiling  {mode}", file=sys.stderr, flush=True)
            if best is not None and best[0] >= share:
                peer.close()
                continue
            if best is not None:
                best[1].close()
            best = share, peer
        assert best is not None
        return best[1]

    def train(self, pins: Mapping[str, object], steps: int = 0) -> list[runs.Event]:
        """Braid's events. By default, it trains until its plan has settled, and then for the timed steps."""
        options = self.options
        settings = self.settings | {f"parallel.{key}": json.dumps(value) for key, value in pins.items()}
        settings |= {
            "train.precision": options.precision,
            "train.steps": steps or runs.SETTLING_STEPS + options.steps,
        }
        with tempfile.TemporaryDirectory() as folder:
            return runs.train(options.workload, options.ranks, Path(folder), settings)

    def braid(self, pins: Mapping[str, object]) -> Timing:
        """Under the plan that it settles on. The peak includes its profiling."""
        events = self.train(pins)
        last = runs.of_kind(events, "step")[-1]
        seconds = runs.timed_seconds(events, self.options.steps)
        return Timing(self.tokens / seconds, last["peak_bytes"], runs.describe(last["plan"]))


def ddp_modes(micro_batch: int = 0) -> list[str]:
    """Eager and compiled, with a rank's samples at once and in any `micro_batch`."""
    modes = ["ddp", *([f"ddp --micro-batch {micro_batch}"] if micro_batch else [])]
    return [mode + compiled for compiled in ("", " --compile") for mode in modes]
