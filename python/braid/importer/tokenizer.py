"""What an import needs of a model's tokenizer. transformers loads it only if something is asked."""

import functools
from pathlib import Path
from typing import Any

import torch
import transformers

from braid.importer.companions import files_in
from braid.importer.errors import BadInput, summary_of
from braid.importer.source import TOKENIZER_FILES
from braid.importer.wrappers import follows


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._problem = "it has no such form of this tokenizer"

    @functools.cached_property
    def _loaded(self) -> Any:
        """None if the model has none, or if transformers cannot load it."""
        if not files_in(self._folder, TOKENIZER_FILES):
            return None
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
        except Exception as error:
            self._problem = summary_of(error)
            return None
        # Without a vocabulary, transformers makes up an empty one.
        names = {"tokenizer.json", *tokenizer.vocab_files_names.values()} - {"tokenizer_config.json"}
        return tokenizer if any((self._folder / name).is_file() for name in names) else None

    def pad_token(self) -> int | None:
        return getattr(self._loaded, "pad_token_id", None)

    def pair_separator(self) -> int | None:
        """The token after which `token_type_ids` are 1, or None if the tokenizer leaves them all 0."""
        if self._loaded is None:
            return None
        pair = self._loaded("one", "two")
        types = pair.get("token_type_ids", [])
        if not any(types):
            return None
        separator: int | None = self._loaded.sep_token_id
        if separator is None or follows(torch.tensor([pair["input_ids"]]), separator)[0].tolist() != types:
            raise BadInput(
                f"the tokenizer gives a pair of texts the token_type_ids {types}, but Braid can only give 1 "
                "to the tokens after the first separator; pass them to your own module, with braid.export"
            )
        return separator

    def complete(self, folder: Path) -> str | None:
        """Adds a tokenizer.json, as older formats leave their rules to transformers. Returns any remark."""
        if (self._folder / "tokenizer.json").is_file():
            return None
        if not files_in(self._folder, TOKENIZER_FILES):
            return "The model has no tokenizer. To train on text, name one in data.tokenizer."
        backend = getattr(self._loaded, "backend_tokenizer", None)
        if backend is None:
            return (
                f"transformers cannot write a tokenizer.json ({self._problem}). If Braid cannot read the "
                "tokenizer's own files, name another in data.tokenizer, or train on token ids."
            )
        backend.save(str(folder / "tokenizer.json"))
        return "Wrote a tokenizer.json, which the model lacked."
