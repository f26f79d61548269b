"""From a model's files to what the exporter takes."""

import inspect
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from braid.importer import inputs, tasks, wrappers
from braid.importer.causality import require_causal
from braid.importer.errors import BadInput
from braid.importer.options import Options
from braid.importer.rewrites import make_exportable
from braid.importer.source import Source
from braid.importer.tensor_files import open_tensors
from braid.importer.tokenizer import Tokenizer
from braid.importer.weights import StreamedModel, build_skeleton


@dataclass(frozen=True)
class Prepared:
    task: str
    config: Any
    """For the imported folder. The model has a copy, which is changed for export."""
    tokenizer: Tokenizer
    streamed: StreamedModel
    module: wrappers.Wrapper
    sample: dict[str, Tensor]
    max_positions: int | None
    pad_token: int | None
    chose_pad_token: bool


def prepare(source: Source, options: Options) -> Prepared:
    config = tasks.read_config(source, options.settings)
    task = tasks.choose_task(config, options.task)
    check_options_apply(task, options)
    model_class = tasks.choose_class(config, task)
    is_other_class = model_class.__name__ not in (config.architectures or [])
    config = tasks.config_for(model_class, config)
    tasks.set_classes(config, options)
    tasks.check_loss(config, task)
    tokenizer = Tokenizer(source.folder)
    chose_pad_token = task == "sequence_classification" and pad_token_of(config) is None
    if chose_pad_token:
        config.get_text_config().pad_token_id = choose_pad_token(tokenizer, config)

    skeleton = build_skeleton(model_class, config)
    if task == "image_classification":
        longest = None
        sample = inputs.image_sample(inputs.image_shape(config, source.folder, options.image_size))
    else:
        longest = inputs.longest_sequence(skeleton, options.sequence)
        sample = inputs.text_sample(config, task, min(inputs.SAMPLE_POSITIONS, longest))

    may_add_head = tasks.classifies(task) and (is_other_class or options.names_classes)
    stored = open_tensors(source.weight_files())
    streamed = StreamedModel(skeleton, config, stored, may_add_head=may_add_head, seed=options.seed)
    make_exportable(streamed.model)
    if task == "causal_lm":
        require_causal(streamed.model.eval())
    config.architectures = [model_class.__name__]
    return Prepared(
        task=task,
        config=config,
        tokenizer=tokenizer,
        streamed=streamed,
        module=wrap(streamed.model, task, tokenizer).train(),
        sample=sample,
        max_positions=longest,
        pad_token=pad_token_of(config),
        chose_pad_token=chose_pad_token,
    )


def check_options_apply(task: str, options: Options) -> None:
    if options.names_classes and not tasks.classifies(task):
        raise BadInput(f"--classes and --labels need a classification task, not {task}; add --task")
    if options.sequence and task == "image_classification":
        raise BadInput(f"--sequence is for text, but the task is {task}; leave it out")
    if options.image_size and task != "image_classification":
        raise BadInput(f"--image-size is for images, but the task is {task}; leave it out")


def is_token_of(config: Any, token: Any) -> bool:
    return isinstance(token, int) and 0 <= token < getattr(config.get_text_config(), "vocab_size", 0)


def pad_token_of(config: Any) -> int | None:
    token: int | None = getattr(config.get_text_config(), "pad_token_id", None)
    return token if is_token_of(config, token) else None


def choose_pad_token(tokenizer: Tokenizer, config: Any) -> int:
    """A decoder finds the end of each text by it. It is the tokenizer's, or else the end-of-text token."""
    ends = getattr(config.get_text_config(), "eos_token_id", None)
    for token in (tokenizer.pad_token(), *(ends if isinstance(ends, list) else [ends])):
        if token is not None and is_token_of(config, token):
            return int(token)
    raise BadInput("the model has no padding token, which classification needs; add --set pad_token_id=ID")


def wrap(model: Any, task: str, tokenizer: Tokenizer) -> wrappers.Wrapper:
    match task:
        case "causal_lm":
            return wrappers.CausalLM(model)
        case "masked_lm":
            return wrappers.MaskedLM(model)
        case "sequence_classification":
            has_types = "token_type_ids" in inspect.signature(model.forward).parameters
            separator = tokenizer.pair_separator() if has_types else None
            return wrappers.SequenceClassifier(model, pad_token_of(model.config), separator)
        case _:
            return wrappers.ImageClassifier(model)
