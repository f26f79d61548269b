"""`braid.fit`: export a module, train it in the engine, and load the weights back."""

import contextlib
import json
import numbers
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from braid import engine
from braid.data.channel import Refusal
from braid.data.forked import serving
from braid.data.lookup import MapDataset, require_map_style
from braid.exporter.folder import GRAPH_FILE, WEIGHTS_FILE, local_folder
from braid.fit_export import export_for
from braid.job_file import flattened, job_text

TRAINING_DATA = "braid.fit:dataset"
VALIDATION_DATA = "braid.fit:validation"
MODEL_FOLDER = "exported"
OWN_KEYS = {
    "model.from": MODEL_FOLDER,
    "data.format": "python",
    "data.train": TRAINING_DATA,
    "checkpoint.enabled": True,
    "output.dir": None,
}
PRECISIONS = {torch.float64: "fp64", torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclass(frozen=True)
class FitResult:
    """Of the whole run, with the steps before any resume."""

    #: The mean loss of each step, from the first.
    losses: list[float] = field(repr=False)
    #: By step. Step 0 is the module as it was given.
    validation_losses: dict[int, float]
    #: The folder with the checkpoints and metrics.jsonl, if one was named.
    output: Path | None


def fit(
    module: nn.Module,
    dataset: MapDataset,
    *,
    batch: int,
    steps: int | None = None,
    epochs: float | None = None,
    ranks: int = 1,
    lr: float = 1e-3,
    validation: MapDataset | float | None = None,
    task: str = "custom",
    precision: str | None = None,
    output: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> FitResult:
    """Trains `module` with AdamW on `ranks` processes of this machine, and leaves the trained weights in it.

    `dataset` is any map-style dataset. `module(**batch)`, or `module(*batch)` if its samples are tuples,
    returns each sample's loss. With another `task`, such as "image_classification", the module returns
    logits.

    `batch` is the global batch size, and one of `steps` and `epochs` is needed. `validation` is a dataset, or
    the fraction to hold out. `precision` is by default that of the parameters. `settings` has any other keys
    of a job file, as in {"optimizer.type": "sgd"}.

    With `output`, checkpoints and metrics are kept in that folder, and a later call resumes from it. On
    Ctrl-C the module gets the weights so far. Raises `ExportError` if it cannot be exported, and
    `EngineError` if training fails.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"the model is a {type(module).__name__}, but it must be a torch.nn.Module")
    if not isinstance(ranks, numbers.Integral) or ranks < 1:
        raise ValueError(f"ranks is {ranks!r}, but it must be a whole number from 1 up")
    datasets = {TRAINING_DATA: checked_dataset("dataset", dataset)}
    if validation is not None and not isinstance(validation, int | float):
        datasets[VALIDATION_DATA] = checked_dataset("validation", validation)
    arguments = {
        "data.validation": VALIDATION_DATA if VALIDATION_DATA in datasets else validation,
        "train.batch": batch,
        "train.steps": steps,
        "train.epochs": epochs,
        "train.precision": precision or precision_of(module),
        "optimizer.lr": lr,
    }
    keys = job_keys(arguments, flattened(settings or {}))
    program = engine.find_program()

    with contextlib.ExitStack() as stack:
        # This forks first, so that the workers share no file that a dataset opens for its first sample.
        socket = stack.enter_context(serving(datasets))
        folder = local_folder(
            output if output is not None else stack.enter_context(temporary_folder())
        ).absolute()
        checkpoints = place_of(keys.get("checkpoint.dir", "checkpoints"), folder)
        export_into(folder, checkpoints, module, list(datasets.values()), task, keys.get("model.sequence"))
        (folder / "job.toml").write_text(job_text(keys | {"output.dir": folder}), encoding="utf-8")
        command = [program, "launch", "-n", str(ranks), "train", str(folder / "job.toml")]
        try:
            engine.run_visibly(command, {"BRAID_FIT_SOCKET": str(socket)}, socket)
        except KeyboardInterrupt:
            if has_checkpoint(checkpoints, folder):
                load_weights(module, program, checkpoints, folder)
            raise
        load_weights(module, program, checkpoints, folder)
        losses = read_losses(folder)
    removal = "" if output is not None else " The run's files are removed; pass `output` to keep them."
    print(f"The module now has the trained weights.{removal}")
    return FitResult(list(losses["step"].values()), losses["eval"], folder if output is not None else None)


def checked_dataset(name: str, dataset: Any) -> MapDataset:
    if isinstance(dataset, tuple) and dataset and all(hasattr(each, "shape") for each in dataset):
        raise TypeError(f"`{name}` is a tuple of arrays; pass torch.utils.data.TensorDataset(*{name})")
    try:
        checked = require_map_style(dataset)
    except Refusal as refusal:
        raise TypeError(f"`{name}` {refusal}") from None
    if len(checked) == 0:
        raise ValueError(f"`{name}` has no samples")
    return checked


def precision_of(module: nn.Module) -> str:
    """That of the widest parameter."""
    types = {each.dtype for each in module.parameters()}
    return next((name for dtype, name in PRECISIONS.items() if dtype in types), "fp32")


def job_keys(arguments: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    if taken := [key for key in settings if key in OWN_KEYS]:
        raise ValueError(f"`settings` has {taken[0]}, which braid.fit sets from its arguments; remove it")
    keys = {**OWN_KEYS, **arguments, **settings}
    if (keys["train.steps"] is None) == (keys["train.epochs"] is None):
        raise ValueError("give the length of the run in either `steps` or `epochs`")
    return {key: value for key, value in keys.items() if value is not None}


def temporary_folder(within: Path | None = None) -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="braid-fit-", dir=within)


def place_of(setting: str | os.PathLike[str], folder: Path) -> Path | str:
    """A path, or the URL of a folder in a bucket."""
    return str(setting) if str(setting).startswith("s3://") else folder / setting


def has_checkpoint(checkpoints: Path | str, folder: Path) -> bool:
    """For a bucket, it goes by the metrics in `folder`."""
    if isinstance(checkpoints, str):
        return any(read_events(folder, "checkpoint"))
    return any(checkpoints.glob("step-*/manifest.json"))


def export_into(
    folder: Path,
    checkpoints: Path | str,
    module: nn.Module,
    datasets: Sequence[MapDataset],
    task: str,
    sequence: int | None,
) -> None:
    """A run that has begun keeps its first export, as its checkpoints refer to the frozen weights there."""
    model = folder / MODEL_FOLDER
    if (folder / "job.toml").exists() and not (model / GRAPH_FILE).exists():
        raise ValueError(
            f"{folder} has a job.toml that braid.fit did not write; name another folder in `output`"
        )
    if not (has_checkpoint(checkpoints, folder) and (model / GRAPH_FILE).exists()):
        export_for(module, datasets, model, task, sequence)
        return
    with temporary_folder(folder) as scratch:
        export_for(module, datasets, Path(scratch), task, sequence)
        if structure_in(model) != structure_in(Path(scratch)):
            raise ValueError(
                f"{folder} holds a run of another module, or of samples of another shape; undo the change to "
                "resume it, or name another folder in `output`"
            )


def structure_in(model: Path) -> dict[str, Any]:
    """Its graph, without what depends on the weights' values."""
    return {**json.loads((model / GRAPH_FILE).read_bytes()), "needs_fp32": None}


def load_weights(module: nn.Module, program: str, checkpoints: Path | str, folder: Path) -> None:
    with temporary_folder(checkpoints.parent if isinstance(checkpoints, Path) else folder) as scratch:
        trained = Path(scratch, "trained")
        # A checkpoint from another machine names that machine's export for its frozen weights.
        options: list[Path | str] = ["--base", folder / MODEL_FOLDER, "--shard-size", "1000TB"]
        engine.run_quietly([program, "checkpoint", "export", checkpoints, trained, *options])
        # What `get_extra_state` gives is not exported, unless it is a tensor.
        extras = {
            name: each for name, each in module.state_dict().items() if not isinstance(each, torch.Tensor)
        }
        module.load_state_dict(extras | load_file(trained / WEIGHTS_FILE))


def read_events(folder: Path, *kinds: str) -> Iterator[dict[str, Any]]:
    """Those of other machines too. After a crash, a line may be cut short."""
    for file in filter(Path.exists, [folder / "history.jsonl", folder / "metrics.jsonl"]):
        with file.open(encoding="utf-8", errors="replace") as lines:
            for line in lines:
                with contextlib.suppress(json.JSONDecodeError):
                    if (event := json.loads(line))["event"] in kinds:
                        yield event


def read_losses(folder: Path) -> dict[str, dict[int, float]]:
    """By event and step, in order. Of a step that was logged twice, the later loss counts."""
    losses: dict[str, dict[int, float]] = {"step": {}, "eval": {}}
    for event in sorted(read_events(folder, *losses), key=lambda event: (event["step"], event["time"])):
        losses[event["event"]][event["step"]] = event["loss"]
    return losses
