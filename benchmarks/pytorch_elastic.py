"""A worker for torchrun: trains a benchmark job under DDP without end, and resumes from its last checkpoint.

It writes its steps as Braid does, to metrics.jsonl in the folder that it is given.
"""

import argparse
import datetime
import itertools
import json
import time
from pathlib import Path

import torch
import torch.distributed as dist
from pytorch_baseline import Shape, make_gradient_pass, make_model

# A frozen peer is found only by this limit.
COLLECTIVE_TIMEOUT = datetime.timedelta(seconds=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--save-every", type=int, required=True)
    parser.set_defaults(mode="ddp", precision="fp32", compile=False, micro_batch=None)
    options = parser.parse_args()

    dist.init_process_group("gloo", timeout=COLLECTIVE_TIMEOUT)
    shape = Shape.of_job(options.job)
    model = make_model(shape, options)
    gradient_pass = make_gradient_pass(model, shape, options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    checkpoint, draft = options.folder / "checkpoint.pt", options.folder / "draft.pt"
    done = 0
    if checkpoint.exists():
        done, weights, moments = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)

    for step in itertools.count(done + 1):
        gradient_pass()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() > 0:
            continue
        with (options.folder / "metrics.jsonl").open("a") as metrics:
            event = {"event": "step", "time": time.time(), "step": step, "world": dist.get_world_size()}
            print(json.dumps(event), file=metrics)
        if step % options.save_every == 0:
            torch.save((step, model.state_dict(), optimizer.state_dict()), draft)
            draft.rename(checkpoint)


if __name__ == "__main__":
    main()
