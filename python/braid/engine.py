"""Finds the `braid` program, and runs it."""

import codecs
import contextlib
import fcntl
import importlib.metadata
import json
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import braid

PROGRAM_VARIABLE = "BRAID"
#: Standard error is held back for this long, as an error that ends the program is raised instead of printed.
HOLD_SECONDS = 2.0
HOW_TO_GET_IT = (
    "Install the conda package, or run scripts/build in a checkout of Braid and set the environment variable "
    f"{PROGRAM_VARIABLE} to its build/bin/braid."
)


class EngineError(RuntimeError):
    """The `braid` program is missing, or has failed. `status` is its exit status, if it ran."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def checkouts() -> Iterator[Path]:
    """The one that this file is in, and the one that pip installed it from."""
    yield Path(__file__).resolve().parent.parent.parent
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        origin = json.loads(importlib.metadata.distribution("braid").read_text("direct_url.json") or "{}")
        url = urllib.parse.urlsplit(origin.get("url", ""))
        if url.scheme == "file":
            folder = Path(urllib.parse.unquote(url.path))
            yield folder.parent if folder.name == "python" else folder


def locate_program() -> str:
    if chosen := os.environ.get(PROGRAM_VARIABLE):
        if found := shutil.which(chosen):
            return found
        raise EngineError(f"{PROGRAM_VARIABLE} is {chosen!r}, which is not a program. {HOW_TO_GET_IT}")
    builds = [checkout / build / "bin" for checkout in checkouts() for build in ("build-cuda", "build")]
    for folder in [Path(sys.executable).parent, *builds, None]:
        if found := shutil.which("braid", path=folder):
            return found
    raise EngineError(
        f"the program `braid` is neither beside {sys.executable} nor on the PATH, and pip does not "
        f"install it. {HOW_TO_GET_IT}"
    )


def find_program() -> str:
    """One whose version differs from this package's at most in the last number."""
    program = os.path.abspath(locate_program())
    result = subprocess.run([program, "--version"], capture_output=True, text=True, errors="replace")
    version = re.match(r"braid (\d+\.\d+\.)\d+", result.stdout)
    if version is None or not braid.__version__.startswith(version[1]):
        said = (result.stdout or result.stderr).partition("\n")[0]
        raise EngineError(
            f"this package needs version {braid.__version__} of Braid, but {program} says {said!r}. "
            + HOW_TO_GET_IT
        )
    return program


def failure(status: int, errors: str) -> EngineError:
    """Its message is the last that the program gave. What came before that is printed."""
    start = ("\n" + errors).rfind("\nbraid: ")
    message = errors[max(0, start) :].removeprefix("braid: ").strip()
    sys.stderr.write(errors[: max(0, start)])
    end = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    return EngineError(message if start >= 0 else f"braid {end}\n{message}".strip(), status)


def run_quietly(command: Sequence[str | Path]) -> None:
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if result.returncode != 0:
        raise failure(result.returncode, result.stderr)


class Relay:
    """Copies a program's output to `sys.stdout` and `sys.stderr`, which in a notebook are not files."""

    def __init__(self, output: IO[bytes], errors: IO[bytes]) -> None:
        self.errors = errors.fileno()
        decoder = codecs.getincrementaldecoder("utf-8")
        self.open_pipes = {each.fileno(): decoder("replace") for each in (output, errors)}
        self.held = ""
        self.last_released = ""

    def run(self) -> None:
        """Until both pipes close. What standard error ended with is then still held."""
        while self.open_pipes:
            watched = select.poll()
            for pipe in self.open_pipes:
                watched.register(pipe, select.POLLIN)
            ready = watched.poll(HOLD_SECONDS * 1000)
            if not ready:
                self.release()
            for pipe, _ in ready:
                self.read(pipe)

    def read(self, pipe: int) -> None:
        piece = os.read(pipe, 1 << 16)
        if not piece:
            del self.open_pipes[pipe]
        elif pipe == self.errors:
            self.held += self.open_pipes[pipe].decode(piece)
        else:
            self.release()
            print(self.open_pipes[pipe].decode(piece), end="", flush=True)

    def release(self) -> None:
        print(self.held, end="", file=sys.stderr, flush=True)
        self.held, self.last_released = "", self.held or self.last_released


@contextlib.contextmanager
def started(
    command: Sequence[str | Path], variables: Mapping[str, str], inherited: int
) -> Iterator["subprocess.Popen[bytes]"]:
    """The program gets SIGTERM when the block is left, or if this process dies in any way."""
    reader, writer = os.pipe()
    with (
        open(reader, "rb") as lifeline,
        open(writer, "wb") as held_end,
        subprocess.Popen(
            command,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=(inherited, reader),
            process_group=0,
        ) as process,
    ):
        # The kernel signals a pipe's owner when its other end closes.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, process.pid)
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGTERM)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        with held_end:
            yield process


def run_visibly(command: Sequence[str | Path], variables: Mapping[str, str], inherited: int) -> None:
    """On Ctrl-C the program saves and stops, and the interrupt is then raised. A second one kills it."""
    with started(command, variables, inherited) as process:
        assert process.stdout is not None and process.stderr is not None
        relay = Relay(process.stdout, process.stderr)
        try:
            relay.run()
        except KeyboardInterrupt:
            try:
                process.send_signal(signal.SIGINT)
                relay.run()
            finally:
                process.kill()
            raise
        if process.wait() != 0:
            raise failure(process.returncode, relay.held or relay.last_released)
        relay.release()
