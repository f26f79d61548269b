"""Trains a benchmark job with PyTorch or DeepSpeed.

For each line of its input, it times that many steps, and prints their median and its peak memory as JSON.

The model, AdamW and clipping are as in Braid. Under bf16, PyTorch's weights stay in fp32 and autocast
narrows them.
"""

import argparse
import contextlib
import importlib
import itertools
import json
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import threading
import time
import tomllib
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.queues import SimpleQueue
from pathlib import Path

# Huge pages spare PyTorch most of its page faults. It reads this as it loads.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

import peer_models
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.multiprocessing.spawn import spawn
from torch.nn import functional

# Of 1 x 1 filters, whose layout is the same either way.
warnings.filterwarnings("ignore", "Grad strides do not match")
# DeepSpeed would get one for every transfer.
warnings.filterwarnings("ignore", ".*torch.distributed.* is deprecated", FutureWarning)


@dataclass
class Shape:
    layers: int
    hidden: int
    heads: int
    vocab: int
    sequence: int
    batch: int

    @staticmethod
    def of_job(path: Path) -> "Shape":
        job = tomllib.loads(path.read_text())
        sizes = {key: job["model"][key] for key in ("layers", "hidden", "heads", "vocab", "sequence")}
        return Shape(**sizes, batch=job["train"]["batch"])


class Input(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.tokens = nn.Embedding(shape.vocab, shape.hidden)
        self.positions = nn.Embedding(shape.sequence, shape.hidden)

    def forward(self, ids: Tensor) -> Tensor:
        return torch.add(self.tokens(ids), self.positions.weight)


class Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width = shape.hidden
        self.head_size = width // shape.heads
        self.attention_norm = nn.LayerNorm(width)
        # Its outputs go head by head, so that tensor parallelism can cut between heads.
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.widen = nn.Linear(width, 4 * width)
        self.narrow = nn.Linear(4 * width, width)

    def forward(self, stream: Tensor) -> Tensor:
        samples, length, _ = stream.shape
        qkv = self.qkv(self.attention_norm(stream)).view(samples, length, -1, 3, self.head_size)
        query, key, value = qkv.permute(3, 0, 2, 1, 4).unbind()
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        stream = stream + self.mix(attended.transpose(1, 2).reshape(samples, length, -1))
        wide = functional.gelu(self.widen(self.mlp_norm(stream)), approximate="tanh")
        return torch.add(stream, self.narrow(wide))


def mean_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float().view(-1, logits.size(-1)), targets.reshape(-1))


def blocks_of_stage(blocks: list[nn.Module], shape: Shape) -> list[nn.Module]:
    """Gives each stage about the same arithmetic, of which the head has as much as several layers."""
    total = shape.layers + shape.vocab / (12 * shape.hidden)
    stages = dist.get_world_size()
    inner = [1 + min(shape.layers, round(total * stage / stages)) for stage in range(1, stages)]
    edges = [0, *inner, len(blocks)]
    return blocks[edges[dist.get_rank()] : edges[dist.get_rank() + 1]]


def make_model(shape: Shape, options: argparse.Namespace) -> nn.Module:
    torch.manual_seed(0)
    layers = [Layer(shape) for _ in range(shape.layers)]
    head = nn.Sequential(nn.LayerNorm(shape.hidden), nn.Linear(shape.hidden, shape.vocab, bias=False))
    blocks: list[nn.Module] = [Input(shape), *layers, head]
    if options.mode == "1f1b":
        blocks = blocks_of_stage(blocks, shape)
    model = nn.Sequential(*blocks)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    if options.mode == "tensor":
        for layer in layers:
            columns = {"qkv": ColwiseParallel(), "widen": ColwiseParallel()}
            parallelize_module(
                layer, mesh, {**columns, "mix": RowwiseParallel(), "narrow": RowwiseParallel()}
            )
    if options.compile:
        for block in blocks:
            block.compile()
    if options.mode == "fsdp":
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if options.precision == "bf16" else None)
        for part in [*blocks, model]:
            fully_shard(part, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    if options.mode == "ddp":
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return model


def make_gradient_pass(model: nn.Module, shape: Shape, options: argparse.Namespace) -> Callable[[], None]:
    """A function that draws this rank's batch, and runs it forward and backward."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    samples = shape.batch // ranks if options.mode in ("ddp", "fsdp") else shape.batch
    micro_batch = options.micro_batch or samples
    loss = torch.compile(mean_loss) if options.compile else mean_loss
    pipeline = None
    if options.mode == "1f1b":
        stage = PipelineStage(model, rank, ranks, torch.device("cpu"))
        pipeline = Schedule1F1B(stage, samples // micro_batch, loss_fn=loss)

    def run() -> None:
        ids = torch.randint(shape.vocab, (samples, shape.sequence + 1))
        narrowed = torch.autocast("cpu", enabled=options.precision == "bf16")
        if pipeline is not None:
            with narrowed:
                inputs = [ids[:, :-1].contiguous()] if rank == 0 else []
                pipeline.step(*inputs, target=ids[:, 1:] if rank == ranks - 1 else None, return_outputs=False)
            return
        for start in range(0, samples, micro_batch):
            part = ids[start : start + micro_batch]
            with contextlib.ExitStack() as stack:
                if isinstance(model, nn.parallel.DistributedDataParallel) and start + micro_batch < samples:
                    stack.enter_context(model.no_sync())
                with narrowed:
                    share = loss(model(part[:, :-1].contiguous()), part[:, 1:]) * (len(part) / samples)
                share.backward()

    return run


def make_pytorch_step(
    model: nn.Module, gradient_pass: Callable[[], None], options: argparse.Namespace
) -> Callable[[], None]:
    # The fused optimizer and clipping refuse a mix of split and whole tensors. Going without clipping, or
    # clipping each stage by its own norm, only makes PyTorch faster.
    whole = options.mode != "tensor"
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=whole)

    def step() -> None:
        gradient_pass()
        if whole:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def make_deepspeed_step(model: nn.Module, shape: Shape, options: argparse.Namespace) -> Callable[[], None]:
    deepspeed = importlib.import_module("deepspeed")
    # These collectives serve only inference, and would be compiled first.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    samples = shape.batch // options.ranks
    micro_batch = options.micro_batch or samples
    # Its default buckets are of 500M elements, which it would allocate for a model of any size.
    buckets = {"reduce_bucket_size": 5e6, "allgather_bucket_size": 5e6}
    config = {
        "train_batch_size": shape.batch,
        "train_micro_batch_size_per_gpu": micro_batch,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": options.precision == "bf16"},
        "zero_optimization": {"stage": options.zero, **buckets},
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step() -> None:
        for part in torch.randint(shape.vocab, (samples, shape.sequence + 1)).split(micro_batch):
            engine.backward(mean_loss(engine(part[:, :-1].contiguous()), part[:, 1:]))
            engine.step()

    return step


def make_step(options: argparse.Namespace) -> Callable[[], None]:
    job = tomllib.loads(options.job.read_text())
    if job["model"].get("family") == "gpt2":
        shape = Shape.of_job(options.job)
        model = make_model(shape, options)
        if options.mode == "deepspeed":
            return make_deepspeed_step(model, shape, options)
        return make_pytorch_step(model, make_gradient_pass(model, shape, options), options)

    if options.mode not in ("single", "ddp"):
        raise SystemExit("only GPT-2 has modes beyond single and ddp")
    replica = nn.parallel.DistributedDataParallel(
        peer_models.make_model(job["model"], options.compile, options.experts), gradient_as_bucket_view=True
    )
    samples = job["train"]["batch"] // options.ranks
    micro_batch = options.micro_batch or samples

    def gradient_pass() -> None:
        for start in range(0, samples, micro_batch):
            count = min(micro_batch, samples - start)
            with replica.no_sync() if start + count < samples else contextlib.nullcontext():
                with torch.autocast("cpu", enabled=options.precision == "bf16"):
                    share = replica(count) * (count / samples)
                share.backward()

    return make_pytorch_step(replica, gradient_pass, options)


def median_seconds(step: Callable[[], None], count: int) -> float:
    """An untimed step comes first, to fill the caches after another program's turn."""
    step()
    seconds = []
    dist.barrier()
    for _ in range(count):
        start = time.perf_counter()
        step()
        dist.barrier()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def run_rank(rank: int, options: argparse.Namespace, meeting: str, counts: "list[SimpleQueue[int]]") -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(options.ranks))
    dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=options.ranks)
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // options.ranks))
    step = make_step(options)

    step()  # It compiles, and allocates.
    while count := counts[rank].get():
        seconds = median_seconds(step, count)
        peak = torch.tensor(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        if rank == 0:
            print(json.dumps({"seconds": seconds, "peak_bytes": peak.item()}), flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path)
    parser.add_argument(
        "--mode", choices=["single", "ddp", "fsdp", "tensor", "1f1b", "deepspeed"], required=True
    )
    parser.add_argument("--zero", type=int, default=1, help="DeepSpeed's stage")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--micro-batch", type=int, help="default: the rank's whole share")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--experts", default="grouped_mm", help="transformers' implementation of them")
    options = parser.parse_args()
    if options.mode == "single":
        options.ranks = 1
    with tempfile.TemporaryDirectory() as folder:
        counts = [multiprocessing.get_context("spawn").SimpleQueue() for _ in range(options.ranks)]

        def pass_on_counts() -> None:
            for count in itertools.chain(map(int, sys.stdin), [0]):
                for queue in counts:
                    queue.put(count)

        threading.Thread(target=pass_on_counts, daemon=True).start()
        spawn(run_rank, (options, f"{folder}/meeting", counts), nprocs=options.ranks)


if __name__ == "__main__":
    main()
