"""TRL's DPO trainer, without the `datasets` package: it needs only a list that can be mapped and filtered."""

import functools
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest import mock

from conftest import references


class Records(list):
    def map(self, function, fn_kwargs=None):
        return Records(record | function(dict(record), **fn_kwargs or {}) for record in self)

    def filter(self, function):
        return Records(filter(function, self))


@functools.cache
def dpo_trainer():
    """The module trl.trainer.dpo_trainer."""
    references()
    import transformers.trainer  # noqa: F401  It must not find the stand-in.
    from accelerate import PartialState

    PartialState(cpu=True)
    classes = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")
    stand_in = mock.MagicMock(
        __spec__=ModuleSpec("datasets", None), **{name: type(name, (), {}) for name in classes}
    )
    sys.modules |= {"datasets": stand_in, "datasets.fingerprint": stand_in}
    from trl.trainer import dpo_trainer

    return dpo_trainer


def trl_examples(records, tokenizer, sequence):
    """The tokens and the loss mask of each chosen answer, and then of its rejected one."""
    trl = dpo_trainer()
    args = SimpleNamespace(max_length=sequence + 1, truncation_mode="keep_start")
    trainer = SimpleNamespace(_tokenizer=tokenizer)
    collate = trl.DataCollatorForPreference(pad_token_id=0, max_length=args.max_length)
    examples = []
    for pair in trl.DPOTrainer._prepare_dataset(trainer, Records(records), tokenizer, args, "train"):
        batch = collate([pair])
        for side, is_real in enumerate(batch["attention_mask"].bool()):
            examples.append(
                [batch[name][side, is_real].tolist() for name in ("input_ids", "completion_mask")]
            )
    return examples
