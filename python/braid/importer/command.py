"""The import, from end to end."""

import dataclasses
from pathlib import Path

from torch import Tensor

from braid.exporter.details import Details
from braid.exporter.export import export
from braid.exporter.report import Report
from braid.importer.companions import copy_companions
from braid.importer.errors import BadInput, refusing
from braid.importer.inputs import resize_preprocessor, text_sample
from braid.importer.options import Options
from braid.importer.output import check_replaceable, replacing
from braid.importer.prepare import Prepared, prepare
from braid.importer.rewrites import has_experts
from braid.importer.source import Source
from braid.importer.tasks import classifies
from braid.importer.weights import some_of
from braid.importer.wrappers import PREFIX

# Tracing takes minutes for a graph of this size.
MAX_UNROLLED_NODES = 50_000


def import_model(name: str, folder: Path, options: Options) -> str:
    """Returns a report for the user. After a `BadInput` or an `ExportError`, `folder` is as it was."""
    check_replaceable(folder)
    source = Source(name)
    prepared = prepare(source, options)
    remarks = remarks_on(prepared, options)
    with replacing(folder) as new:
        report = export_at_full_length(prepared, new, options)
        copy_companions(source.folder, new)
        if options.image_size:
            resize_preprocessor(new, options.image_size)
        with refusing("transformers cannot write the config"):
            prepared.config.save_pretrained(new)
        if "tokens" in prepared.sample and (remark := prepared.tokenizer.complete(new)):
            remarks.append(remark)
    return "\n".join([str(dataclasses.replace(report, folder=folder)), describe_task(prepared), *remarks])


def export_at_full_length(prepared: Prepared, folder: Path, options: Options) -> Report:
    """A model that loops over positions holds only for its sample's length, so the user must choose it."""

    def run(sample: dict[str, Tensor]) -> Report:
        details, weights = details_of(prepared), prepared.streamed.read
        return export(prepared.module, sample, folder, task=prepared.task, details=details, weights=weights)

    report = run(prepared.sample)
    longest = prepared.max_positions
    if longest is None or report.positions is None or report.positions[1] == longest:
        return report
    least, most = report.positions
    if least == most:
        check_unrolled_length(report, most, options.sequence)
    elif options.sequence is None:
        return report
    return run(text_sample(prepared.config, prepared.task, longest))


def check_unrolled_length(report: Report, sample_length: int, wanted: int | None) -> None:
    nodes = sum(len(block["nodes"]) for block in report.graph["blocks"])
    limit = max(sample_length, MAX_UNROLLED_NODES * sample_length // nodes)
    if wanted is None or wanted > limit:
        raise BadInput(
            "the model's code depends on the length of the text, as a loop over positions does, so its graph "
            f"holds for one length only; choose that with --sequence, up to {limit}"
        )


def details_of(prepared: Prepared) -> Details:
    config = prepared.config
    has_labels = classifies(prepared.task)
    return Details(
        name=config.architectures[0],
        prefix=PREFIX,
        max_positions=prepared.max_positions,
        pad_token=prepared.pad_token,
        labels=tuple(str(label) for _, label in sorted(config.id2label.items())) if has_labels else (),
    )


def describe_task(prepared: Prepared) -> str:
    if "images" in prepared.sample:
        return f"The task is {prepared.task}, on images of shape {list(prepared.sample['images'].shape[1:])}."
    return f"The task is {prepared.task}."


def remarks_on(prepared: Prepared, options: Options) -> list[str]:
    """Each way in which the imported model is not simply the stored one."""
    streamed = prepared.streamed
    remarks = []
    if streamed.new:
        remarks.append(
            f"The head for {prepared.config.num_labels} classes is new, with random weights from the seed "
            f"{options.seed}: {some_of(streamed.new)}."
        )
    elif options.names_classes:
        remarks.append(f"The stored head is kept, as it already has {prepared.config.num_labels} classes.")
    if streamed.unused:
        remarks.append(f"Left out, as the model does not use them: {some_of(streamed.unused)}.")
    if prepared.chose_pad_token:
        remarks.append(f"The config had no pad_token_id, so it is now {prepared.pad_token}.")
    if any(map(has_experts, streamed.model.modules())):
        remarks.append(
            "Every expert runs on every token, and only the chosen ones count. There is no load-balancing "
            "loss, as in transformers without output_router_logits."
        )
    return remarks
