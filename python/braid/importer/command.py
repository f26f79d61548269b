"""The import, from end to end."""

from pathlib import Path

from braid.exporter.details import Details
from braid.exporter.export import export
from braid.importer.companions import copy_companions
from braid.importer.errors import refusing
from braid.importer.options import Options
from braid.importer.output import check_replaceable, replacing
from braid.importer.prepare import Prepared, prepare
from braid.importer.rewrites import has_experts
from braid.importer.source import Source
from braid.importer.tasks import classifies
from braid.importer.weights import some_of
from braid.importer.wrappers import PREFIX


def import_model(name: str, folder: Path, options: Options) -> str:
    """Returns a report for the user. Raises `BadInput` or `ExportError`, and then leaves `folder` as it was."""
    check_replaceable(folder)
    source = Source(name)
    prepared = prepare(source, options)
    remarks = remarks_on(prepared, options)
    with replacing(folder) as new:
        report = export(
            prepared.module,
            prepared.sample,
            new,
            task=prepared.task,
            details=details_of(prepared),
            weights=prepared.streamed.read,
        )
        copy_companions(source.folder, new)
        with refusing("transformers cannot write the config"):
            prepared.config.save_pretrained(new)
        if "tokens" in prepared.sample and (remark := prepared.tokenizer.complete(new)):
            remarks.append(remark)
    return "\n".join([headline(name, folder, prepared), *remarks, str(report)])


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


def headline(name: str, folder: Path, prepared: Prepared) -> str:
    if prepared.max_positions:
        inputs = f"sequences of up to {prepared.max_positions} tokens"
    else:
        inputs = f"images of shape {list(prepared.sample['images'].shape[1:])}"
    return f"Imported {name} into {folder}, for {prepared.task} on {inputs}."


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
