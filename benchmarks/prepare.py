"""How fast `braid prepare` tokenizes, beside pyarrow with `tokenizers`, and how its time grows.

Run it through scripts/with-references, after `scripts/build`.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import runs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENT_LINES = 100
ROWS_AT_ONCE = 1000


def measured(command: list[str]) -> tuple[float, float]:
    """Its seconds, and its peak of resident memory in MiB."""
    start = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise subprocess.CalledProcessError(status, command)
    return time.monotonic() - start, usage.ru_maxrss / 1024


def write_documents(text: Path, path: Path, megabytes: float) -> None:
    """Of lines that are drawn at random, in one row group."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    lines = text.read_text().splitlines(keepends=True)
    chance = random.Random(0)
    rows = int(megabytes * 1e6 * len(lines) / DOCUMENT_LINES / text.stat().st_size)
    documents = ["".join(chance.choices(lines, k=DOCUMENT_LINES)) for _ in range(rows)]
    table = pa.table({"text": documents, "id": range(rows)})
    pq.write_table(table, path, row_group_size=rows, compression="none")


def tokenize_with_peer(path: Path, output: Path) -> None:
    import numpy as np
    import pyarrow.parquet as pq
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(MODEL)
    with output.open("wb") as file:
        for batch in pq.ParquetFile(path).iter_batches(ROWS_AT_ONCE, columns=["text"]):
            for encoding in tokenizer.encode_batch_fast(batch["text"].to_pylist(), add_special_tokens=False):
                np.array(encoding.ids, np.uint16).tofile(file)


def in_child(*words: object) -> tuple[float, float]:
    """A child starts with its parent's peak of memory, so this process does no large work itself."""
    return measured([sys.executable, __file__, *map(str, words)])


def prepare(path: Path, sequence: int = 1024) -> tuple[float, float]:
    job = path.with_name("job.toml")
    job.write_text(
        f'[model]\nfrom = "{MODEL}"\nsequence = {sequence}\n[data]\ntrain = "{path.name}"\ncache = "cache"\n'
        "[train]\nsteps = 1\nbatch = 1\n"
    )
    shutil.rmtree(path.with_name("cache"), ignore_errors=True)
    return measured([str(runs.BRAID), "prepare", str(job), "--show", "1"])


def chat_seconds(folder: Path, turns: int) -> float:
    """For chats that are kept whole."""
    turn = [{"role": "user", "content": "Name a knot."}, {"role": "assistant", "content": "The bowline."}]
    path = folder / "chats.jsonl"
    path.write_text(50 * (json.dumps({"messages": turn * (turns // 2)}) + "\n"))
    return prepare(path, sequence=12 * turns)[0]


def compare(text: Path, megabytes: float) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        path = folder / "documents.parquet"
        chat_seconds(folder, 20)  # Which downloads the tokenizer.
        few, many = chat_seconds(folder, 400), chat_seconds(folder, 4000)
        print(f"Chats of 400 and 4,000 turns: {few:.1f} s and {many:.1f} s, or {many / few:.1f} times")

        in_child("write", text, "--megabytes", megabytes / 10, "--path", path)
        tenth, tenth_memory = prepare(path)
        in_child("write", text, "--megabytes", megabytes, "--path", path)
        ours, memory = prepare(path)
        print(f"A tenth of the rows: {tenth:.1f} s in {tenth_memory:.0f} MiB, or 1/{ours / tenth:.1f}")
        print(f"Braid, {path.stat().st_size / 1e6:,.0f} MB of Parquet: {ours:.1f} s in {memory:.0f} MiB")
        theirs, their_memory = in_child("peer", text, "--path", path)
        print(f"The peer: {theirs:.1f} s in {their_memory:.0f} MiB, or {theirs / ours:.1f} times as long")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "part", choices=["compare", "write", "peer"], help="the last two are parts of the first"
    )
    parser.add_argument("text", type=Path, help="a text file, whose lines make the documents")
    parser.add_argument("--megabytes", type=float, default=1000)
    parser.add_argument("--path", type=Path)
    options = parser.parse_args()
    if options.part == "write":
        write_documents(options.text, options.path, options.megabytes)
    elif options.part == "peer":
        tokenize_with_peer(options.path, options.path.with_suffix(".bin"))
    else:
        compare(options.text, options.megabytes)


if __name__ == "__main__":
    main()
