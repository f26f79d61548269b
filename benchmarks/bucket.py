"""Times saves of gpt2 with AdamW to a bucket, and loads from it, beside a memcpy and s5cmd.

Run it with scripts/with-s3. It starts a MinIO server on loopback, unless it is given a bucket.
"""

import argparse
import contextlib
import functools
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import runs
from checkpoint import LOADS, PINS, RANKS, SAME, SAVED_PLAN, Times, report, time_memcpy, timed, use_memory

# Its defaults, and Braid's own parts. The faster one counts.
S5CMD_SETTINGS = [[], ["--concurrency", "8", "--part-size", "8"]]
PLANS = [SAME, "tensor 2", "data 3, ZeRO-3"]
STEPS = 2


def s5cmd(*words: object, check: bool = True) -> bool:
    endpoint = os.environ.get("AWS_ENDPOINT_URL", "")
    command = ["s5cmd", "--log", "error", "--endpoint-url", endpoint, *map(str, words)]
    return subprocess.run(command, check=check, stderr=None if check else subprocess.DEVNULL).returncode == 0


@contextlib.contextmanager
def local_bucket(folder: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    user, password = "benchmark", secrets.token_hex()
    os.environ.pop("AWS_SESSION_TOKEN", None)
    os.environ.update(AWS_ENDPOINT_URL=f"http://{address}", AWS_EC2_METADATA_DISABLED="true")
    os.environ.update(AWS_ACCESS_KEY_ID=user, AWS_SECRET_ACCESS_KEY=password, AWS_REGION="us-east-1")
    settings = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "HOME": str(folder)}
    settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CI_CD": "1"}
    command = ["minio", "server", "--quiet", "--address", address, str(folder / "minio")]
    with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL) as server:
        try:
            while not s5cmd("mb", "s3://benchmark", check=False):
                assert server.poll() is None, "minio has exited"
                time.sleep(0.2)
            yield "s3://benchmark"
        finally:
            server.kill()


def time_braid(folder: Path, url: str, times: Times) -> int:
    """Returns the state's size. An upload is timed at the last step, when no training competes with it."""
    settings = {**PINS, **runs.SAVING, "train.steps": STEPS, "checkpoint.keep": STEPS}
    direct = settings | {"checkpoint.dir": f"{url}/direct", "checkpoint.every": 1}
    first, *_ = runs.of_kind(runs.train("gpt2", RANKS, folder, direct | SAVED_PLAN), "checkpoint")
    times["pause"].append(first["pause_seconds"])
    times["while training"].append(first["seconds"])
    for name in PLANS:
        ranks, plan = LOADS[name]
        use_memory(RANKS * first["bytes"])
        (resume,) = runs.of_kind(runs.train("gpt2", ranks, folder, direct | plan), "resume")
        times[name].append(resume["seconds"])
    s5cmd("rm", f"{url}/*")

    for key, kind in [("dir", "checkpoint"), ("shared_dir", "upload")]:
        once = settings | SAVED_PLAN | {f"checkpoint.{key}": f"{url}/{key}", "checkpoint.every": 0}
        times[key].append(runs.of_kind(runs.train("gpt2", RANKS, folder / key, once), kind)[0]["seconds"])
        s5cmd("rm", f"{url}/*")
    return int(first["bytes"])


def time_s5cmd(checkpoint: Path, url: str, size: int, times: Times) -> None:
    """It reads from memory and writes to memory, as Braid does."""
    uploads, downloads = [], []
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        shutil.copytree(checkpoint, name, dirs_exist_ok=True)
        for flags in S5CMD_SETTINGS:
            up, down = (
                ["cp", *flags, f"{name}/*", f"{url}/plain/"],
                ["cp", *flags, f"{url}/plain/*", f"{name}/"],
            )
            uploads.append(timed(functools.partial(s5cmd, *up)))
            for file in Path(name).iterdir():
                file.unlink()
            use_memory(RANKS * size)
            downloads.append(timed(functools.partial(s5cmd, *down)))
            s5cmd("rm", f"{url}/*")
    times["s5cmd upload"].append(min(uploads))
    times["s5cmd download"].append(min(downloads))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=runs.count, default=3)
    parser.add_argument("--folder", type=Path, help="for the server and local checkpoints, with 8 GB free")
    parser.add_argument("--bucket", help="an s3:// URL, under which a folder is made and then deleted")
    options = parser.parse_args()
    times: Times = defaultdict(list)
    for _ in range(options.rounds):
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.folder)))
            bucket = options.bucket or stack.enter_context(local_bucket(folder))
            url = f"{bucket.rstrip('/')}/benchmark-{secrets.token_hex(4)}"
            size = time_braid(folder, url, times)
            time_s5cmd(folder / f"shared_dir/checkpoints/step-{STEPS:08}", url, size, times)
            time_memcpy(size // 4, times)

    print(f"The state is {size / 2**30:.2f} GiB. Over {options.rounds} rounds:")
    report(times, "Pause", {"memcpy": "memcpy", "pause": "Braid"})
    uploads = {"dir": "Braid, from memory", "shared_dir": "Braid, from the disk"}
    report(times, "Upload", {"s5cmd upload": "s5cmd", **uploads, "while training": "Braid, while training"})
    report(times, "Load", {"s5cmd download": "s5cmd"} | {name: f"Braid, {name}" for name in PLANS})


if __name__ == "__main__":
    main()
