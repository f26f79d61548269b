"""Reads a model's config, and chooses its task and its class from transformers' own tables."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from braid.importer.errors import BadInput, refusing
from braid.importer.options import Options
from braid.importer.source import Source

CLASS_NAMES: Mapping[str, Mapping[str, Any]] = {
    "causal_lm": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked_lm": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "sequence_classification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "image_classification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}


def classifies(task: str) -> bool:
    return task.endswith("_classification")


def read_config(source: Source, settings: Mapping[str, Any]) -> Any:
    """`settings` replace its values. A dot in a key goes into a nested config."""
    file = source.folder / "config.json"
    with refusing(f"{file} is not a JSON object"):
        values = {**json.loads(file.read_bytes())}
    kind = values.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        way_out = (
            "the model brings its own code, which Braid never runs; load it yourself, and call braid.export"
            if "auto_map" in values
            else "upgrade transformers, or load the model yourself and call braid.export"
        )
        raise BadInput(
            f"{file}: model_type is {kind!r}, which transformers {transformers.__version__} lacks; {way_out}"
        )
    if values.get("quantization_config"):
        raise BadInput(f"{source.name} is quantized, so it cannot be trained; import the original model")
    with refusing(f"transformers cannot read {file}"):
        config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    for key, value in settings.items():
        set_value(config, key, value)
    if config.is_encoder_decoder:
        raise BadInput(
            f"{source.name} is an encoder-decoder model, which cannot be imported; wrap it in a module that "
            "returns each sample's loss, and call braid.export"
        )
    return config


def set_value(config: Any, key: str, value: Any) -> None:
    name, _, rest = key.partition(".")
    known = config.to_dict()
    if name not in known and name not in config.attribute_map:
        raise BadInput(f"--set {key}: the config has no such key; it has {', '.join(sorted(known))}")
    if not rest:
        with refusing(f"--set {key}"):
            setattr(config, name, value)
    elif isinstance(getattr(config, name), transformers.PreTrainedConfig):
        set_value(getattr(config, name), rest, value)
    else:
        raise BadInput(f"--set {key}: {name} is not a nested config; set all of {name}, in JSON")


def class_names(task: str, config: Any) -> Sequence[str]:
    names = CLASS_NAMES[task].get(config.model_type, ())
    return [names] if isinstance(names, str) else names


def choose_task(config: Any, wanted: str | None) -> str:
    possible = [task for task in CLASS_NAMES if class_names(task, config)]
    if not possible:
        raise BadInput(
            f"transformers has no {config.model_type} model for any of the tasks {', '.join(CLASS_NAMES)}; "
            "wrap it in a module that returns each sample's loss, and call braid.export"
        )
    if wanted in possible:
        return wanted
    choices = f"choose --task {' or '.join(possible)}"
    if wanted:
        raise BadInput(
            f"--task is {wanted}, but transformers has no such {config.model_type} model; {choices}"
        )
    stored = config.architectures or []
    matches = [task for task in possible if set(stored) & set(class_names(task, config))]
    if len(matches) != 1:
        found = (
            f"is a {stored[0]}, whose head does not settle the task" if stored else "names no architecture"
        )
        raise BadInput(f"the model {found}; {choices}, or give it a loss of your own and call braid.export")
    return matches[0]


def choose_class(config: Any, task: str) -> Any:
    names = class_names(task, config)
    name = next((name for name in names if name in (config.architectures or [])), names[0])
    with refusing(f"transformers cannot load its {name}"):
        return getattr(transformers, name)


def config_for(model_class: Any, config: Any) -> Any:
    """A class that is only the text part of a larger model takes only that part of its config."""
    if model_class.config_class == config.sub_configs.get("text_config"):
        return config.get_text_config()
    return config


def set_classes(config: Any, options: Options) -> None:
    if not options.names_classes:
        return
    labels = options.labels or [f"LABEL_{index}" for index in range(options.classes or 0)]
    if options.labels or len(labels) != config.num_labels:
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: index for index, label in enumerate(labels)}
    config.problem_type = "single_label_classification"


def check_loss(config: Any, task: str) -> None:
    """Refuses a config under which transformers' loss is not the task's plain cross-entropy."""
    if classifies(task):
        problem = config.problem_type or ("regression" if config.num_labels == 1 else None)
        if problem not in (None, "single_label_classification"):
            raise BadInput(
                f"the model's head is for {problem}, but {task} has one class for each sample; give it a "
                "new head with --classes, or a loss of your own with braid.export"
            )
    if getattr(config.get_text_config(), "output_router_logits", False):
        raise BadInput(
            "output_router_logits is true, which adds a load-balancing loss that mixes a batch's samples; "
            "train without that loss, with --set output_router_logits=false"
        )
