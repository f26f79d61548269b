"""Reads tokenized text, under Braid's names or under those of transformers."""

from typing import Any

import numpy as np

from braid.data.channel import Refusal
from braid.data.values import Array, as_numbers, require_class, require_integers, take

IGNORE_INDEX = -100
NO_TARGET = -1
# A tokenizer gives these beside the ids, and they change no loss.
DESCRIPTIVE_KEYS = ("special_tokens_mask", "offset_mapping", "word_ids")


def read_text(sample: dict[str, Any], task: str, sequence: int, target_sequence: int) -> dict[str, Array]:
    """Gives "tokens" without padding, and "targets" or "labels". It removes the keys that it reads."""
    if task == "causal_lm" and "input_ids" not in sample and {"tokens", "labels"} <= sample.keys():
        raise Refusal(
            'has "tokens" and "labels", which may or may not be shifted; give "tokens" and "targets" if they '
            'are, and "input_ids" and "labels" if not'
        )
    padded = require_integers(*take(sample, "input_ids", "tokens"), dimensions=1)
    kept = unpadded_part(sample, len(padded))
    tokens = padded[kept]
    if task == "sequence_classification":
        fields = {"tokens": tokens, "labels": require_class(*take(sample, "labels", "label"))}
    elif task == "seq2seq_lm":
        fields = {"tokens": tokens, "targets": decoder_targets(sample)}
        require_length(fields["targets"], "targets", target_sequence, "model.target_sequence")
    elif task == "masked_lm" or "targets" in sample:
        fields = {"tokens": tokens, "targets": targets_for(padded, *take(sample, "targets", "labels"))[kept]}
    else:
        fields = shifted(tokens, targets_for(padded, "labels", sample.pop("labels", padded))[kept])
    require_length(fields["tokens"], "input tokens", sequence, "model.sequence")
    refuse_other_rows(sample)
    return fields


def unpadded_part(sample: dict[str, Any], count: int) -> slice:
    if "attention_mask" in sample:
        mask = as_numbers(sample.pop("attention_mask"))
        if mask is None or mask.shape != (count,):
            raise Refusal(f'has {count} tokens, but its "attention_mask" is not a row of as many numbers')
        (places,) = np.nonzero(mask)
        part = slice(places[0], places[-1] + 1) if len(places) > 0 else slice(0)
        if (mask[part] != 1).any():
            raise Refusal('has an "attention_mask" that is not one run of ones; it may only mark padding')
        return part
    length = int(require_integers("length", sample.pop("length", count), dimensions=0))
    if not 0 <= length <= count:
        raise Refusal(f'has the "length" {length}, but {count} tokens')
    return slice(length)


def targets_for(tokens: Array, name: str, value: Any) -> Array:
    targets = require_integers(name, value, dimensions=1)
    if len(targets) != len(tokens):
        raise Refusal(f'has {len(tokens)} tokens and {len(targets)} "{name}", but needs as many of each')
    return np.where(targets == IGNORE_INDEX, NO_TARGET, targets)


def shifted(tokens: Array, labels: Array) -> dict[str, Array]:
    """Each token predicts the next label. A text too short for that, such as an empty line, has no target."""
    if len(tokens) < 2:
        return {"tokens": np.zeros(1, np.int64), "targets": np.full(1, NO_TARGET, np.int64)}
    return {"tokens": tokens[:-1], "targets": labels[1:]}


def decoder_targets(sample: dict[str, Any]) -> Array:
    """They are also the decoder's input, so only padding at their end may be ignored."""
    name, value = take(sample, "targets", "labels")
    targets = require_integers(name, value, dimensions=1)
    count = np.count_nonzero(targets >= 0)
    if (targets[:count] < 0).any():
        raise Refusal(f'has a negative id within its "{name}", but only their end may be padding')
    return targets[:count]


def require_length(row: Array, noun: str, limit: int, key: str) -> None:
    if len(row) == 0:
        raise Refusal(f"has no {noun}; leave out empty samples")
    if len(row) > limit:
        raise Refusal(f"has {len(row)} {noun}, but {key} is {limit}; raise it, or truncate the samples")


def refuse_other_rows(sample: dict[str, Any]) -> None:
    """Ignoring "position_ids" or "completion_mask" would train on something else than the user means."""
    for name, value in list(sample.items()):
        row = as_numbers(value)
        if row is None or row.ndim == 0 or name in DESCRIPTIVE_KEYS:
            continue
        if name != "token_type_ids" or row.any():
            raise Refusal(
                f'has "{name}", which Braid cannot give the model; remove that key, and mark what is not to '
                f'be trained on with {IGNORE_INDEX} in "labels"'
            )
        del sample[name]
