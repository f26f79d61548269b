"""One rank of DeepSpeed itself. It trains FOLDER/initial on FOLDER/samples.pt, once for each config."""

import json
import sys
from pathlib import Path

import deepspeed
import torch
import transformers

folder, rank, world = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=world)
# Its shared-memory collectives would be compiled first, and leave files in /dev/shm.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
samples = torch.load(folder / "samples.pt")

for config in map(Path, sys.argv[4:]):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "initial", dtype=torch.float32)
    engine, optimizer, _, _ = deepspeed.initialize(
        model=model.train(), model_parameters=model.parameters(), config=str(config)
    )
    shape = (-1, engine.gradient_accumulation_steps(), world, engine.train_micro_batch_size_per_gpu())
    tokens, targets = (samples[name].unflatten(0, shape)[:, :, rank] for name in ("tokens", "targets"))
    steps = []
    for inputs, wanted in zip(tokens, targets, strict=True):
        rate, total = optimizer.param_groups[0]["lr"], torch.zeros((), dtype=torch.float64)
        for micro_inputs, micro_wanted in zip(inputs, wanted, strict=True):
            logits = engine(micro_inputs).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), micro_wanted.flatten())
            total += loss.item() / len(inputs) / world
            engine.backward(loss)
            engine.step()
        torch.distributed.all_reduce(total)
        steps.append(dict(lr=rate, loss=total.item()))
    engine.destroy()
    if rank == 0:
        config.with_suffix(".steps").write_text(json.dumps(steps))
