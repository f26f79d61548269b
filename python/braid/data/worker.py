"""A worker, which loads the samples that a rank asks for into shared memory."""

import os
from typing import Any

import numpy as np

from braid.data.channel import Channel, Refusal, describe_exception
from braid.data.lookup import MapDataset
from braid.data.processes import flush_output
from braid.data.samples import Fields, ModelInputs, read_sample
from braid.data.seeding import seed_generators
from braid.data.values import Array

MAX_UNUSED_KEYS = 32


class Worker:
    def __init__(self, dataset: MapDataset, model: ModelInputs, memory: int) -> None:
        self.dataset = dataset
        self.model = model
        self.memory = memory
        self.used_bytes = 0

    def serve(self, rank: Channel) -> None:
        while (request := rank.receive()) is not None:
            answer = self.check if request.content["checks"] else self.share
            self.used_bytes = 0  # The rank has read all of the last request's samples.
            try:
                for index, key in request.content["samples"]:
                    rank.send(answer(index, key))
            except BaseException as error:
                rank.send({"error": describe_exception(error)})

    def load(self, index: int, key: int) -> tuple[Fields, list[str]]:
        seed_generators(key)
        try:
            return read_sample(self.dataset[index], self.model)
        finally:
            flush_output()

    def share(self, index: int, key: int) -> dict[str, Any]:
        fields, _ = self.load(index, key)
        return {"fields": {name: self.write(values) for name, values in fields.items()}}

    def write(self, values: Array) -> dict[str, Any]:
        place = {"type": values.dtype.name, "shape": values.shape, "offset": self.used_bytes}
        rest = np.ravel(values).view(np.uint8).data
        while rest:
            count = os.pwrite(self.memory, rest, self.used_bytes)
            self.used_bytes += count
            rest = rest[count:]
        return place

    def check(self, index: int, key: int) -> dict[str, Any]:
        first, unused = self.load(index, key)
        contents = {name: values.tobytes() for name, values in first.items()}
        if contents != {name: values.tobytes() for name, values in self.load(index, key)[0].items()}:
            raise Refusal(
                "differs when it is loaded twice with the same seed, so results would depend on the plan. "
                "Draw from the global generators of random, numpy.random or torch, or seed the dataset's own "
                "from them in __getitem__, and change no stored sample in place"
            )
        return {"unused": unused[:MAX_UNUSED_KEYS]}
