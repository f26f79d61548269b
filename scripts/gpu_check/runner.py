"""Runs the programs of one part of the check, within its deadline."""

import contextlib
import json
import lzma
import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
ON_THIS_MACHINE = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "UCX_TLS": "sm,self"}
# A stall must be named before its part's time runs out.
ON_THIS_MACHINE["BRAID_NCCL_TIMEOUT"] = "45s"

Event = dict[str, Any]
Settings = Mapping[str, object]


class CheckFailed(Exception):
    pass


class NotRun(Exception):
    """The machine lacks something that the part needs."""


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise CheckFailed(complaint)


def of_kind(events: list[Event], kind: str) -> list[Event]:
    return [event for event in events if event["event"] == kind]


def assignments(settings: Settings) -> list[str]:
    return [
        f"{key}={json.dumps(str(value), ensure_ascii=False) if isinstance(value, Path) else value}"
        for key, value in settings.items()
    ]


def set_flags(settings: Settings) -> list[str]:
    return [word for assignment in assignments(settings) for word in ("--set", assignment)]


@dataclass
class Runner:
    programs: Path
    data: Path
    output: Path
    scratch: Path
    gpus: int
    has_bf16: bool
    overrides: Settings = field(default_factory=dict)  # Of every job, so that a test can shrink them.
    deadline: float = float("inf")
    figures: dict[str, object] = field(default_factory=dict)
    cpu_losses: list[float] | None = None

    @property
    def log(self) -> Path:
        return self.output / "check.log"

    def program(self, name: str) -> Path:
        """A bundle has some compressed, and they look for their libraries in ../lib."""
        libraries = self.programs.resolve().parent / "lib"
        if not (libraries / f"{name}.xz").exists():
            return self.programs / name
        program = self.scratch / name / "bin" / name
        if not program.exists():
            program.parent.mkdir(parents=True)
            (self.scratch / name / "lib").symlink_to(libraries)
            program.write_bytes(lzma.decompress((libraries / f"{name}.xz").read_bytes()))
            program.chmod(0o700)
        return program

    def run(self, *words: object, status: int = 0, env: Mapping[str, str] | None = None) -> str:
        """Gives what the command has printed, which also goes to the log."""
        command = [str(word) for word in words]
        caches = ("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        variables = {
            **os.environ,
            **ON_THIS_MACHINE,
            **{name: str(self.scratch / name.lower()) for name in caches},
            "TMPDIR": str(self.scratch),
            "BRAID_PROFILE_CACHE": "off",
            **(env or {}),
        }
        with self.log.open("ab+") as log:
            shown = [f"{name}={value}" for name, value in (env or {}).items()]
            log.write(f"$ {shlex.join([*shown, *command])}\n".encode())
            log.flush()
            start = log.tell()
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=variables,
                start_new_session=True,
            )
            try:
                process.wait(min(self.deadline - time.monotonic(), 1e6))
            except subprocess.TimeoutExpired:
                raise CheckFailed(
                    f"{Path(command[0]).name} was still running when its time ran out; see --minutes"
                ) from None
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            log.seek(start)
            printed = log.read().decode(errors="replace")
        require(
            process.returncode == status, f"{Path(command[0]).name} exited with status {process.returncode}"
        )
        return printed

    def suite(self, *words: object, env: Mapping[str, str]) -> str:
        """Runs a GoogleTest program, and says how many of its tests have passed."""
        counts = dict(re.findall(r"\[ +(PASSED|SKIPPED) +\] (\d+) test", self.run(*words, env=env)))
        require(counts.get("PASSED", "0") != "0", "no test ran")
        skipped = f", and {counts['SKIPPED']} were not run" if "SKIPPED" in counts else ""
        return f"{counts['PASSED']} tests passed{skipped}"

    def training(self, job: Path, name: str, settings: Settings, ranks: int = 1) -> list[object]:
        """The command that trains in a folder of that name."""
        everything = {"output.dir": self.scratch / name, **settings, **self.overrides}
        return [self.programs / "braid", "launch", "-n", ranks, "train", job, *set_flags(everything)]

    def train(self, job: Path, name: str, settings: Settings, ranks: int = 1) -> list[Event]:
        """Gives the events of every run in that folder."""
        self.run(*self.training(job, name, settings, ranks))
        return [json.loads(line) for line in (self.scratch / name / "metrics.jsonl").read_text().splitlines()]
