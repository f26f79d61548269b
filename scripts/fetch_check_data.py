"""Puts what the GPU check trains on in a folder: a text, three real tokenizers, and the ids that they give.

The text is the manual, unless a file is named. The tokenizers come from Hugging Face.
"""

import argparse
import importlib
import json
import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download

ROOT = Path(__file__).resolve().parent.parent
# Between them they need PCRE2, utf8proc and SentencePiece.
TOKENIZERS = {
    "gpt2/tokenizer.json": "openai-community/gpt2",
    "bert/tokenizer.json": "google-bert/bert-base-uncased",
    "t5/spiece.model": "google-t5/t5-small",
}
COMPARED_IDS = 256
# GPT-2's tokenizer must make a few samples of 1,024 tokens of it, and the bundle must stay small.
TEXT_BYTES = range(50_000, 4_000_001)


def ids_of(text: str, file: Path) -> list[int]:
    if file.suffix == ".model":
        return list(importlib.import_module("sentencepiece").SentencePieceProcessor(str(file)).encode(text))
    tokenizer = importlib.import_module("tokenizers").Tokenizer.from_file(str(file))
    return list(tokenizer.encode(text, add_special_tokens=False).ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("text", type=Path, nargs="?")
    options = parser.parse_args()
    pages = [options.text] if options.text else sorted(ROOT.glob("docs/*.md"))
    try:
        text = "\n".join(page.read_text(encoding="utf-8-sig") for page in pages)
    except (OSError, UnicodeDecodeError) as error:
        parser.exit(2, f"cannot read {options.text} as UTF-8 text: {error}\n")
    if "\0" in text:
        parser.exit(2, f"{options.text} has null characters, as UTF-16 does; save it as UTF-8\n")
    if (size := len(text.encode())) not in TEXT_BYTES:
        parser.exit(2, f"the text has {size:,} bytes, but needs {TEXT_BYTES[0]:,} to {TEXT_BYTES[-1]:,}\n")
    expected = {}
    for name, model in TOKENIZERS.items():
        file = options.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(hf_hub_download(model, file.name), file)
        expected[name] = ids_of(text[: TEXT_BYTES[0]], file)[:COMPARED_IDS]
    (options.folder / "text.txt").write_text(text, encoding="utf-8")
    (options.folder / "token-ids.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
