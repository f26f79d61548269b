"""Braid's speed and memory against PyTorch's and DeepSpeed's, side by side on this machine.

It first tries each of the peers' modes once. Then, in each of several rounds, it measures the ceiling and
runs Braid and the fastest of those modes in turn. Run it with scripts/with-references.
"""

import argparse
import functools
import json
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import runs
from arithmetic import sample_flops
from speed_report import Match, Result, table, write_section


def both_ways(*modes: str) -> list[str]:
    return [mode + compiled for mode in modes for compiled in ["", " --compile"]]


# The peers' modes by kind, each with the keys of [parallel] that make Braid do the same. N is all the ranks.
KINDS: dict[str, tuple[list[str], dict[str, object]]] = {
    "single": (both_ways("single", "single --micro-batch 4"), {}),
    "ddp": (both_ways("ddp", "ddp --micro-batch 2"), {"data": "N", "zero": 0}),
    "fsdp": (both_ways("fsdp"), {"data": "N", "zero": 3}),
    "tensor": (both_ways("tensor --micro-batch 4"), {"tensor": "N"}),
    "1f1b": (both_ways("1f1b --micro-batch 2"), {"pipeline": "N", "schedule": "1f1b"}),
    **{
        f"zero{stage}": (
            [f"deepspeed --zero {stage}", f"deepspeed --zero {stage} --micro-batch 2"],
            {"data": "N", "zero": stage},
        )
        for stage in (1, 2, 3)
    },
}


def has_bf16() -> bool:
    return "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def timed_seconds(events: list[runs.Event], count: int) -> float:
    """The median of a run's last steps."""
    return float(statistics.median(step["seconds"] for step in runs.of_kind(events, "step")[-count:]))


class Bench:
    def __init__(self, options: argparse.Namespace, settings: Mapping[str, object] | None = None) -> None:
        """`settings` change the job for Braid."""
        self.options = options
        self.settings = dict(settings or {})
        job = runs.read_job(options.workload)
        self.model = job["model"]
        self.tokens = job["train"]["batch"] * self.model.get("sequence", 1)

    def output_of(self, script: str, *arguments: object) -> str:
        command = [sys.executable, str(runs.HERE / script), *map(str, arguments)]
        return subprocess.check_output(command, text=True)

    def ceiling(self) -> float:
        """In tokens a second."""
        token_flops: float = sample_flops(self.model) / self.model.get("sequence", 1)
        return float(self.output_of("ceiling.py", self.options.precision)) / token_flops

    def peer(self, mode: str, steps: int) -> tuple[float, int]:
        """Its tokens a second, and its largest rank's bytes."""
        options = self.options
        flags = f"--mode {mode} --ranks {options.ranks} --precision {options.precision} --steps {steps}"
        output = self.output_of("pytorch_baseline.py", runs.job_file(options.workload), *flags.split())
        figures = json.loads(re.findall(r'^{"seconds".*', output, re.MULTILINE)[-1])
        return self.tokens / figures["seconds"], figures["peak_bytes"]

    def fastest(self, modes: list[str]) -> str:
        """Tries each of the peers' modes briefly, if there is a choice."""
        if len(modes) == 1:
            return modes[0]
        rates = {}
        for mode in modes:
            rates[mode] = self.peer(mode, steps=2)[0]
            print(f"{self.tokens / rates[mode]:8.2f} s a step  {mode}", file=sys.stderr, flush=True)
        return max(rates, key=rates.__getitem__)

    def train(self, pins: Mapping[str, object], steps: int = 0) -> list[runs.Event]:
        """Braid's events. By default, it trains until its plan has settled, and then for the timed steps."""
        options = self.options
        settings = self.settings | {
            f"parallel.{key}": options.ranks if value == "N" else json.dumps(value)
            for key, value in pins.items()
        }
        settings |= {"train.precision": options.precision, "train.steps": steps or 4 + options.steps}
        with tempfile.TemporaryDirectory() as folder:
            return runs.train(options.workload, options.ranks, Path(folder), settings)

    def braid(self, pins: Mapping[str, object]) -> tuple[float, int, str]:
        """As `peer`, under the plan that Braid settles on, and that plan. The peak includes its profiling."""
        events = self.train(pins)
        last = runs.of_kind(events, "step")[-1]
        return (
            self.tokens / timed_seconds(events, self.options.steps),
            last["peak_bytes"],
            runs.describe(last["plan"]),
        )


def engine_of(mode: str) -> str:
    return "DeepSpeed" if mode.startswith("deepspeed") else "PyTorch"


def line_up(bench: Bench) -> list[tuple[dict[str, object], list[str]]]:
    """Braid's pins in each match, and the modes that it meets."""
    options = bench.options
    tried = {}
    for mode in options.mode or [mode for modes, _ in KINDS.values() for mode in modes]:
        tried[mode] = 0.0
        if not options.mode:
            tried[mode] = bench.peer(mode, steps=3)[0]
            print(f"{tried[mode]:8.0f} tokens/s  {mode}", flush=True)

    def fastest(modes: list[str]) -> list[str]:
        known = sorted((mode for mode in modes if mode in tried), key=tried.__getitem__)
        return known if options.mode else known[-1:]

    engines = [[mode for mode in tried if engine_of(mode) == name] for name in ("PyTorch", "DeepSpeed")]
    matches: list[tuple[dict[str, object], list[str]]] = [({}, fastest(engines[0]) + fastest(engines[1]))]
    if options.memory_limit:
        matches.append(({"memory_limit": options.memory_limit}, []))
    if options.mode_for_mode:
        matches += [(pins, fastest(modes)) for modes, pins in KINDS.values() if pins and fastest(modes)]
    return matches


def note(result: Result, rate: float, peak_bytes: int, ceiling: float) -> None:
    result.rates.append(rate)
    result.shares.append(rate / ceiling)
    result.peak_bytes = max(result.peak_bytes, peak_bytes)
    print(f"{rate:8.0f} tokens/s  {rate / ceiling:4.0%}  {result.engine}: {result.mode}", flush=True)


def main() -> None:
    processor = Path("/proc/cpuinfo").read_text()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=["tiny", "small", "gpt2"], default="small")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16" if has_bf16() else "fp32")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=5, help="timed steps in each run")
    parser.add_argument("--mode", action="append", help="run just these, as in --mode 'ddp --compile'")
    parser.add_argument("--mode-for-mode", action="store_true", help="also pin Braid to each kind of mode")
    parser.add_argument("--memory-limit", help="also run Braid under this limit")
    parser.add_argument("--write", action="store_true", help="put the table and plot in docs/performance.md")
    options = parser.parse_args()
    if options.precision == "bf16" and not has_bf16():
        parser.error("this processor has no bf16 instructions, so a bf16 comparison would mean nothing")
    options.mode = [mode.removeprefix("--mode ") for mode in options.mode or []]

    bench = Bench(options)
    pairs = line_up(bench)
    matches = [
        Match(Result("Braid", ""), [Result(engine_of(mode), mode) for mode in modes]) for _, modes in pairs
    ]
    for _ in range(options.rounds):
        ceiling = bench.ceiling()
        run_once = functools.cache(bench.peer)  # A mode may be in two matches.
        for (pins, _), match in zip(pairs, matches, strict=True):
            rate, peak_bytes, match.braid.mode = bench.braid(pins)
            note(match.braid, rate, peak_bytes, ceiling)
            for peer in match.peers:
                note(peer, *run_once(peer.mode, options.steps), ceiling)

    by_speed = sorted(matches[0].peers, key=lambda peer: peer.rate)
    matches[0].peers = list({peer.engine: peer for peer in by_speed}.values())  # Each engine's fastest.
    name = re.findall(r"model name\s*: (.*)", processor)[0]
    title = f"{options.workload} in {options.precision}, {options.rounds} rounds on {name}"
    print(f"\n{title}:\n{table(matches)}")
    if options.write:
        section = options.workload
        if options.precision == "fp32":
            section += "-fp32" if "avx512f" in processor else "-avx2"
        write_section(runs.HERE.parent / "docs" / "performance.md", section, title, matches)


if __name__ == "__main__":
    main()
