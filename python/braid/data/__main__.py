"""`python -m braid.data SOCKET`, which a rank starts. It imports PyTorch only in the server that it forks."""

import atexit
import importlib
import os
import socket
import sys

import braid
from braid.data.channel import Channel, Refusal, describe_exception
from braid.data.processes import Supervisor, outlast_stop_signals, remove_openmp_marker


def check_installation(version: str) -> None:
    if version != braid.__version__:
        raise Refusal(f"has version {braid.__version__} of the braid package, and the program is {version}")
    for name in ("torch", "numpy"):
        try:
            importlib.import_module(name)
        except Exception as error:
            raise Refusal(f"cannot import {name} ({error})") from error


def run_server(rank: Channel) -> None:
    request = rank.receive()
    if request is None:
        return
    try:
        check_installation(request.content["version"])
        from braid.data.lookup import find_dataset
        from braid.data.server import serve
    except Exception as error:
        rank.send({"error": describe_exception(error)})
        return
    remove_openmp_marker(os.getpid())
    rank.send({})
    serve(rank, find_dataset)
    atexit._run_exitfuncs()  # A dataset may have temporary files.


def main() -> None:
    descriptor = int(sys.argv.pop())
    # A launcher's sockets must close when the rank ends.
    os.closerange(descriptor + 1, os.sysconf("SC_OPEN_MAX"))
    os.set_inheritable(descriptor, False)
    os.environ.pop("PYTHONSAFEPATH", None)
    outlast_stop_signals()
    supervisor = Supervisor(gives_groups=True)
    supervisor.start(Channel(socket.socket(fileno=descriptor)), run_server)
    supervisor.wait()


if __name__ == "__main__":
    main()
