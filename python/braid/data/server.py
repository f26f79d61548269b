"""A rank's server, which constructs each dataset once, so that its workers share the memory."""

import functools
import os
import socket
from collections.abc import Callable

import torch

from braid.data.channel import Channel, describe_exception
from braid.data.lookup import MapDataset
from braid.data.processes import Supervisor, flush_output
from braid.data.samples import ModelInputs
from braid.data.worker import Worker


def serve(rank: Channel, find_dataset: Callable[[str, str], MapDataset]) -> None:
    """Forks a worker for each request, until the rank has gone. `find_dataset` takes a name and a folder."""
    torch.set_num_threads(1)
    find_once = functools.cache(find_dataset)
    supervisor = Supervisor(gives_groups=False, requests=rank)
    while (request := rank.receive()) is not None:
        end, memory = request.descriptors
        try:
            dataset = find_once(request.content["name"], request.content["folder"])
            reply: dict[str, int | str] = {"size": len(dataset)}
            worker = Worker(dataset, ModelInputs(**request.content["model"]), memory)
            supervisor.start(Channel(socket.socket(fileno=end)), worker.serve)
        except BaseException as error:
            reply = {"error": describe_exception(error)}
        os.close(memory)
        flush_output()
        rank.send(reply)
        supervisor.wait()
    supervisor.stop_all()
