"""Serves a map-style dataset's samples to a rank of the engine, whose side is in data/python/.

Each rank has a *server*, which constructs the datasets and forks their *workers*. Its parent only supervises
it: that is `python -m braid.data`, or under `braid.fit` a fork of the calling process.

Each server and worker has a Unix socket to the rank, on which a packet is a JSON object.

    Rank to server   {"version"}, once, unless it is under `braid.fit`
                     {"name", "folder", "model"}, with a new worker's socket and shared memory
    Server to rank   {"size"}
    Rank to worker   {"samples": [[index, key], ...], "checks"}
    Worker to rank   For each sample: {"fields": {NAME: {"type", "shape", "offset"}}, "unused"}

Any reply may be {"error"} instead, after which the rest of the request is dropped. If a process ends, its
parent sends {"ended"} in its place. Both texts complete a sentence whose subject the rank supplies.
"""
