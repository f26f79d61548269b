"""Forks processes that each serve one socket, and that never outlive the rank at its other end."""

import contextlib
import functools
import os
import select
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass

from braid.data.channel import Channel

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
POLL_MILLISECONDS = 100
GRACE_SECONDS = 0.5


def outlast_stop_signals() -> None:
    """A scheduler signals all of a job's processes, and the rank needs samples until it has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # This process group is not the terminal's.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    restore_signals_in_forks()


@functools.cache
def restore_signals_in_forks() -> None:
    """A dataset's own `multiprocessing.Pool` ends its processes with SIGTERM."""
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def remove_openmp_marker(process: int) -> None:
    """LLVM's OpenMP creates this file in each process, and only its teardown deletes it."""
    with contextlib.suppress(OSError):
        os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{process}_{os.getuid()}")


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()


def fork(body: Callable[[], None], *, in_own_group: bool) -> int:
    """Runs `body` in a child, which never returns to the caller's code, or runs its exit handlers."""
    flush_output()
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        with warnings.catch_warnings():
            # The child uses none of PyTorch's threads, just as a DataLoader's worker does not.
            warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
            process = os.fork()
        if process == 0:
            run_child(body, in_own_group)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    return process


def run_child(body: Callable[[], None], in_own_group: bool) -> None:
    status = 1
    try:
        remove_openmp_marker(os.getpid())
        if in_own_group:
            os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        outlast_stop_signals()
        body()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        flush_output()
        os._exit(status)


def describe_end(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    if code >= 0:
        return f"exited with status {code}"
    hint = "; if you did not kill it, the system may have run out of memory" if code == -signal.SIGKILL else ""
    return f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"


@dataclass
class Child:
    process: int
    rank: Channel
    is_reaped: bool = False

    def has_ended(self) -> bool:
        return os.waitid(os.P_PID, self.process, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


class Supervisor:
    """Tells a rank when the child that serves it has ended, and ends a child whose rank has gone.

    With `gives_groups`, each child leads a process group, and all that it has started ends with it.
    """

    def __init__(self, *, gives_groups: bool, requests: Channel | None = None) -> None:
        self.gives_groups = gives_groups
        self.requests = requests
        self.children: dict[int, Child] = {}

    def start(self, rank: Channel, serve: Callable[[Channel], None]) -> None:
        def body() -> None:
            for other in [self.requests, *(child.rank for child in self.children.values())]:
                if other is not None:
                    other.socket.close()
            serve(rank)

        self.children[rank.socket.fileno()] = Child(fork(body, in_own_group=self.gives_groups), rank)

    def wait(self) -> None:
        """Supervises until `requests` is readable, or without that, until all the ranks have gone."""
        while self.requests is not None or self.children:
            watched = select.poll()
            for descriptor in self.children:
                watched.register(descriptor, select.POLLRDHUP)
            if self.requests is not None:
                watched.register(self.requests.socket, select.POLLIN)
            ready = {descriptor for descriptor, _ in watched.poll(POLL_MILLISECONDS)}
            for descriptor, child in list(self.children.items()):
                if descriptor in ready:
                    self.stop(self.children.pop(descriptor))
                elif not child.is_reaped and child.has_ended():
                    self.report(child)
            if self.requests is not None and self.requests.socket.fileno() in ready:
                return

    def stop_all(self) -> None:
        for child in self.children.values():
            child.rank.shut_down()
        while self.children:
            self.stop(self.children.popitem()[1])

    def report(self, child: Child) -> None:
        # The socket stays open, as closing it with a request unread would discard this message.
        child.rank.send({"ended": describe_end(self.reap(child))})
        child.rank.stop_sending()

    def stop(self, child: Child) -> None:
        """A child that is idle has seen the socket close too, and is ending in good order."""
        if not child.is_reaped:
            deadline = time.monotonic() + GRACE_SECONDS
            while not child.has_ended() and time.monotonic() < deadline:
                time.sleep(0.002)
            self.reap(child)
        child.rank.socket.close()

    def reap(self, child: Child) -> int:
        os.kill(child.process, signal.SIGKILL)
        if self.gives_groups:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.process, signal.SIGKILL)
        _, status = os.waitpid(child.process, 0)
        child.is_reaped = True
        remove_openmp_marker(child.process)
        return status
