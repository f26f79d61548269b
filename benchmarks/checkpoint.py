"""Times saves and loads of gpt2 with AdamW, beside a memcpy, a write and torch.distributed.checkpoint."""

import argparse
import ctypes
import json
import mmap
import os
import shutil
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import runs
import torch
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import async_save, save

RANKS = 2
PINS: dict[str, object] = {"train.precision": "fp32", "parallel.micro_batch": 1, "parallel.recompute": 0}
SAVED_PLAN: dict[str, object] = {"parallel.data": RANKS, "parallel.zero": 1}
SAME = "the same plan"
LOADS: dict[str, tuple[int, dict[str, object]]] = {
    SAME: (RANKS, SAVED_PLAN),
    "tensor 2": (2, {"parallel.tensor": 2}),
    "pipeline 2": (2, {"parallel.pipeline": 2}),
    "one rank": (1, {}),
    "data 3, ZeRO-3": (3, {"parallel.data": 3, "parallel.zero": 3}),
    "data 2, ZeRO-0": (2, {"parallel.data": 2, "parallel.zero": 0}),
}
STEPS = 3
LOADS_IN_A_ROUND = 4  # They are short, and so the noisiest.

Times = dict[str, list[float]]


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def use_memory(size: int) -> None:
    """A virtual machine may hand idle memory to its host, and take longer than a load to get it back."""
    with mmap.mmap(-1, size + size // 2, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        for start in range(0, len(memory), mmap.PAGESIZE):
            memory[start] = 1


def time_braid(folder: Path, times: Times) -> dict[str, list[int]]:
    """Returns the shape of each tensor of the state. The last save is left out: it is in the foreground."""
    settings = {**PINS, **runs.SAVING, "train.steps": STEPS, "checkpoint.every": 1, "checkpoint.keep": STEPS}
    saves = runs.of_kind(runs.train("gpt2", RANKS, folder, settings | SAVED_PLAN), "checkpoint")
    for event in saves[:-1]:
        times["braid pause"].append(event["pause_seconds"])
        times["braid durable"].append(event["seconds"])
    for name, (ranks, plan) in LOADS_IN_A_ROUND * list(LOADS.items()):
        use_memory(RANKS * saves[0]["bytes"])
        times[name].append(
            runs.of_kind(runs.train("gpt2", ranks, folder, settings | plan), "resume")[0]["seconds"]
        )
    manifest = json.loads((folder / f"checkpoints/step-{STEPS:08}/manifest.json").read_text())
    return {
        f"{field}/{name}": shape for field in manifest["fields"] for name, shape in manifest["shapes"].items()
    }


def time_memcpy(elements: int, times: Times) -> None:
    source, target = torch.rand(elements), torch.zeros(elements)

    def copy(threads: int) -> None:
        part = source.nbytes // threads
        with ThreadPoolExecutor(threads) as pool:
            for start in range(0, part * threads, part):
                pool.submit(ctypes.memmove, target.data_ptr() + start, source.data_ptr() + start, part)

    for _ in range(2):
        times["memcpy"].append(min(timed(lambda: copy(1)), timed(lambda: copy(RANKS))))


def time_write(folder: Path, elements: int, times: Times) -> None:
    source = torch.rand(elements)

    def write() -> None:
        with (folder / "plain").open("wb") as file:
            file.write(source.numpy().data)
            file.flush()
            os.fsync(file.fileno())

    times["write"].append(timed(write))


def time_pytorch(folder: Path, shapes: dict[str, list[int]], times: Times) -> None:
    state = {name: torch.rand(shape) for name, shape in shapes.items()}
    times["dcp save"].append(
        timed(lambda: save(state, storage_writer=FileSystemWriter(folder / "dcp", thread_count=RANKS)))
    )
    start = time.perf_counter()
    saving = async_save(state, storage_writer=FileSystemWriter(folder / "dcp-async", thread_count=RANKS))
    times["dcp pause"].append(time.perf_counter() - start)
    assert isinstance(saving, Future)
    saving.result()
    times["dcp durable"].append(time.perf_counter() - start)
    times["dcp load"].append(timed(lambda: load(state, checkpoint_id=folder / "dcp")))


def report(times: Times, title: str, rows: dict[str, str]) -> None:
    """The first row is what the others are compared with."""
    print(f"\n{title}")
    base = times[next(iter(rows))]
    for key, label in rows.items():
        middle, best = statistics.median(times[key]), min(times[key])
        medians = f"median {middle:6.3f} s {middle / statistics.median(base):5.2f}x"
        ends = f"best {best:6.3f} s {best / min(base):5.2f}x   worst {max(times[key]):6.3f} s"
        print(f"  {label:<24}{medians}   {ends}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="on the disk to measure, with 6 GB free")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    times: Times = defaultdict(list)
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory(dir=options.folder) as name:
            folder = Path(name)
            shapes = time_braid(folder, times)
            shutil.rmtree(folder / "checkpoints")
            os.sync()
            elements = sum(torch.Size(shape).numel() for shape in shapes.values())
            time_memcpy(elements, times)
            time_write(folder, elements, times)
            time_pytorch(folder, shapes, times)
        os.sync()

    print(f"The state is {4 * elements / 2**30:.2f} GiB. Over {options.rounds} rounds:")
    report(times, "Pause", {"memcpy": "memcpy", "braid pause": "Braid", "dcp pause": "PyTorch's async_save"})
    durable = {
        "braid durable": "Braid, while training",
        "dcp save": "PyTorch's save",
        "dcp durable": "PyTorch's async_save",
    }
    report(times, "Until durable", {"write": "write and fsync", **durable})
    report(times, "Load", {name: f"Braid, {name}" for name in LOADS} | {"dcp load": "PyTorch's load"})


if __name__ == "__main__":
    main()
