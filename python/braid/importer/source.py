"""Finds the files of SOURCE, which is a folder or a name on the Hugging Face Hub."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import snapshot_download

from braid.importer.errors import BadInput, refusing

# In order of preference.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
TOKENIZER_FILES = (
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab*.json",
    "vocab*.txt",
    "merges.txt",
    "*.model",
    "*.codes",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
# What an import copies, as patterns.
COMPANION_FILES = (
    *TOKENIZER_FILES,
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
)
HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>\S+))?")


class Source:
    """A model's folder. From the Hub, it has only the small files until `weight_files` is called."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._repository: str | None = None
        self.folder = Path(name)
        if not self.folder.is_dir():
            self._open_hub()
        if not (self.folder / "config.json").is_file():
            if (self.folder / "adapter_config.json").exists():
                raise BadInput(f"{name} is a PEFT adapter; import its base model, and name it in lora.from")
            raise BadInput(
                f"{name} has no config.json; name a model that transformers' save_pretrained wrote"
            )

    def _open_hub(self) -> None:
        match = HUB_NAME.fullmatch(self.name)
        if not match or self.folder.exists():
            raise BadInput(f"{self.name} is neither a folder nor a Hub name, such as owner/model@revision")
        self._repository = match["repository"]
        with refusing(f"{self.name} is not a folder, and cannot be downloaded from the Hub"):
            self._download(["config.json", "adapter_config.json", *COMPANION_FILES], match["revision"])

    def _download(self, patterns: Sequence[str], revision: str | None) -> None:
        assert self._repository is not None
        self.folder = Path(snapshot_download(self._repository, revision=revision, allow_patterns=[*patterns]))

    def _fetch(self, names: Sequence[str]) -> None:
        if self._repository and not all((self.folder / name).is_file() for name in names):
            with refusing(f"cannot download the weights of {self.name}"):
                self._download(names, self.folder.name)  # A snapshot's folder is named after its commit.

    def weight_files(self) -> list[Path]:
        for name in WEIGHT_FILES:
            self._fetch([name])
            if (self.folder / name).is_file():
                return self._shards(name) if name.endswith(".json") else [self.folder / name]
        raise BadInput(f"{self.name} has no weights: none of {', '.join(WEIGHT_FILES)} is there")

    def _shards(self, index_name: str) -> list[Path]:
        index = self.folder / index_name
        with refusing(f"{index} has no weight_map from tensors to files"):
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            outside = [name for name in names if Path(name).name != name]
        if outside:
            raise BadInput(f"{index} names {outside[0]!r}, but shards must be files in its own folder")
        self._fetch(names)
        for name in names:
            if not (self.folder / name).is_file():
                raise BadInput(f"{index} names {name!r}, which is not there; download all of the shards")
        return [self.folder / name for name in names]
