"""Serves datasets that exist only in this process, and so need be neither importable nor picklable."""

import contextlib
import os
import socket
from collections.abc import Iterator, Mapping

from braid.data.channel import Channel
from braid.data.lookup import MapDataset
from braid.data.processes import Supervisor, fork
from braid.data.server import serve


@contextlib.contextmanager
def serving(datasets: Mapping[str, MapDataset]) -> Iterator[int]:
    """Gives a socket for the ranks to inherit, through which each asks for a server.

    The socket has no name, so no other process can reach it. The ranks must have ended when the block does.
    """
    own, for_ranks = (Channel(end) for end in socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET))

    def supervise() -> None:
        for_ranks.socket.close()
        supervisor = Supervisor(gives_groups=True, requests=own)
        while (request := own.receive()) is not None:
            rank = Channel(socket.socket(fileno=request.descriptors[0]))
            supervisor.start(rank, lambda rank: serve(rank, lambda name, _: datasets[name]))
            supervisor.wait()
        supervisor.stop_all()

    with for_ranks.socket:
        with own.socket:
            process = fork(supervise, in_own_group=True)
        try:
            yield for_ranks.socket.fileno()
        finally:
            for_ranks.shut_down()
            with contextlib.suppress(ChildProcessError):
                os.waitpid(process, 0)
