"""How long `braid plan` searches, on uniform and mixed clusters. Exits 1 if any misses its goal."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import runs

Nodes = tuple[str, int, int, str]  # The device, the nodes, each one's devices, and its network.

CASES: list[tuple[str, int, list[Nodes]]] = [
    ("llama-3-8b", 512, [("A100-80", 1, 8, "100Gbit/s"), ("V100-16", 3, 8, "100Gbit/s")]),
    ("llama-3-70b", 2048, [("H100", 16, 8, "400Gbit/s")]),
    (
        "llama-3-8b",
        2048,
        [("A100-80", 4, 8, "100Gbit/s"), ("V100-16", 8, 8, "100Gbit/s"), ("L4", 8, 4, "50Gbit/s")],
    ),
    ("qwen3-30b-a3b", 1024, [("H100", 16, 8, "3200Gbit/s")]),
    ("qwen3-235b-a22b", 16384, [("H100", 2048, 8, "3200Gbit/s")]),
    ("llama-3-8b", 16384, [("H100", 2048, 8, "3200Gbit/s")]),
    ("llama-3-70b", 2048, [("H100", 2048, 8, "3200Gbit/s")]),
    ("gpt3-175b", 4096, [("H100", 2048, 8, "3200Gbit/s")]),
    ("llama-3-70b", 8192, [("H100", 1024, 8, "3200Gbit/s"), ("A100-80", 1024, 8, "800Gbit/s")]),
]


def main() -> None:
    print("| Model | Batch | Cluster | Search | Step | Gain from stage degrees |\n" + "| --- " * 6 + "|")
    is_met = True
    for preset, batch, groups in CASES:
        with tempfile.TemporaryDirectory() as folder:
            job, cluster = Path(folder) / "job.toml", Path(folder) / "cluster.toml"
            job.write_text(f'[model]\npreset = "{preset}"\n[train]\nbatch = {batch}\n')
            table = '[[nodes]]\ndevice = "{}"\ncount = {}\ndevices = {}\nnetwork = "{}"\n'
            cluster.write_text("".join(table.format(*group) for group in groups))
            command = [str(runs.BRAID), "plan", str(job), "--cluster", str(cluster), "--json"]
            advice = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        devices = sum(count * each for _, count, each, _ in groups)
        is_met = is_met and advice["search_seconds"] < (1 if devices <= 128 else 3)
        names = ", ".join(f"{count * each:,} {device}" for device, count, each, _ in groups)
        gain = f"{advice['gain_over_uniform']:.1%}" if "gain_over_uniform" in advice else ""
        print(
            f"| {preset} | {batch:,} | {names} | {advice['search_seconds']:.2f} s"
            f" | {advice['plans'][0]['step_seconds']:.2f} s | {gain} |",
            flush=True,
        )
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()
