"""Disks that can fill up."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest
from conftest import run


class SmallDisk:
    """A tmpfs on a folder, which only commands that follow `enter` see. Others reach it as `outside`.

    `within` is the command prefix that enters namespaces in which this process is root.
    """

    def __init__(self, folder, size="16m", within=None):
        folder.mkdir(parents=True, exist_ok=True)
        unshare = [*within, "unshare"] if within else ["unshare", "--user", "--map-root-user"]
        script = 'mount -t tmpfs -o size="$0" tmpfs "$1" && echo mounted && cat'
        command = [*unshare, "--mount", "sh", "-c", script, size, folder]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not self.holder.stdout.readline() and not os.environ.get("CI"):
            pytest.skip("needs user namespaces")
        user = [] if within and os.getuid() == 0 else ["--user", "--preserve-credentials"]
        self.enter = ["nsenter", "--target", str(self.holder.pid), *user, "--mount"]
        self.folder = folder
        self.outside = Path(f"/proc/{self.holder.pid}/root{folder}")

    def mount(self, *options):
        run([*self.enter, "mount", *options, self.folder])

    def make_read_only(self):
        """The system refuses while a file is open for writing."""
        command = [*self.enter, "mount", "-o", "remount,ro,bind", self.folder]
        while subprocess.run(command, capture_output=True).returncode:
            assert self.holder.poll() is None

    def fill(self):
        with contextlib.suppress(OSError), (self.outside / "filler").open("ab", buffering=0) as filler:
            while True:
                filler.write(bytes(4096))

    def free(self):
        (self.outside / "filler").unlink()

    def close(self):
        self.holder.communicate()
