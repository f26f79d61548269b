"""What the tests of tokenizers and chat templates share."""

import functools
import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import BRAID, ROOT, fail_or_skip_download

os.environ["TOKENIZERS_PARALLELISM"] = "false"

PROSE = (ROOT / "examples/demo/rope-walk.txt").read_text()[:12000]

ODD_TEXTS = [
    "",
    " ",
    "a",
    "Hello, world! It's 2024, isn't it? I'LL pay $3.50 -- or 1234567 (no_more)...",
    "  two  spaces \t tab\n\nlines\r\n and trailing   ",
    "\xa0no\u2003break\u3000wide\u200bzero\u180emongol\u2028line\x85next\x1cfile\x0b\x0c\ufeffmark",
    "caf\xe9 cafe\u0301 \xc5\u212bA\u030a q\u0323\u0307 q\u0307\u0323 \u0130stanbul \u1e9e\xdf \u01c5",
    "\ufb01n \uff21\uff22 \u2460 \xbd \xb2 \u2167 \u3392 \ufdfa \uff76\uff9e \u24b6 \u2026 \xaa\u0301",
    "Привет, мир! ΟΔΥΣΣΕΥΣ שָׁלוֹם مَرْحَبًا ١٢٣ नमस्ते दुनिया क्षि สวัสดีครับ น้ำ",
    "中文没有空格。日本語のテキスト、한국어 \u1112\u1161\u11ab \U00020000\uf900",
    "😀 👩\u200d👩\u200d👧 👍🏽 🇫🇷🇩🇪 ❤\ufe0f 1\ufe0f\u20e3",
    "nul\0 bell\x07 del\x7f soft\xad \ufffd \ue000 \U0010ffff ▁ ▁▁x Ġ Ā ##ing",
    "<s> a</s>b <mask> c  [MASK] [CLS]d<|endoftext|> <extra_id_0> e<extra_id_17>f <unk><|im_end|>\n<0x41>",
    "x" * 150 + " " * 40 + "=" * 33,
]


def mixtures(count, words=()):
    """Those texts' characters and words, and any others, in orders that nobody would think of."""
    chance = random.Random(0)
    text = " ".join(ODD_TEXTS[:-1])
    parts = [*text, *text.split(), *[" "] * 100, *words * 40]
    return ["".join(chance.choices(parts, k=chance.randint(1, 12))) for _ in range(count)]


TEXTS = [*ODD_TEXTS, *mixtures(150), PROSE[:3000]]


class BadInput(Exception):
    pass


class Driver:
    """Runs driver.cpp. It starts with the tokenizer of bytes."""

    def __init__(self, program="text_driver"):
        command = [Path(BRAID).with_name(program)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def ask(self, verb, **request):
        self.process.stdin.write(json.dumps({"verb": verb, **request}, default=str).encode() + b"\n")
        self.process.stdin.flush()
        line = self.process.stdout.readline()
        assert line, f"the driver ended with {self.process.wait()}"
        reply = json.loads(line)
        if "error" in reply:
            raise BadInput(reply["error"])
        return reply["result"]

    def open(self, path):
        return self.ask("open", path=path)

    def encode(self, text):
        return self.ask("encode", text=text)

    def decode(self, ids):
        return self.ask("decode", ids=ids)

    def render(self, source, messages, add_generation_prompt=False):
        return self.ask(
            "render", source=source, messages=messages, add_generation_prompt=add_generation_prompt
        )

    def assert_equals(self, reference, texts=TEXTS):
        """`reference` is a tokenizer of the `tokenizers` library."""
        for text in texts:
            ids = reference.encode(text, add_special_tokens=False).ids
            assert self.encode(text) == ids, ascii(text[:200])
            assert self.decode(ids) == reference.decode(ids), ascii(text[:200])


@functools.cache
def download(name, file="tokenizer.json"):
    """A file of a published model. The network is asked only if the cache lacks it."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, file)
    try:
        return Path(cached if isinstance(cached, str) else hf_hub_download(name, file))
    except Exception as error:
        fail_or_skip_download(f"{file} of {name}", error)


def published(name, folder, *files):
    """Fills `folder` with copies of a model's two configs and these files, and no others."""
    folder.mkdir(exist_ok=True)
    for file in ("config.json", "tokenizer_config.json", *files):
        shutil.copyfile(download(name, file), folder / file)
    return folder


def train_sentence_piece(path, **options):
    import sentencepiece

    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(PROSE.splitlines()),
            model_writer=file,
            minloglevel=2,
            num_threads=1,
            hard_vocab_limit=False,
            **{"vocab_size": 500, **options},
        )
    return sentencepiece.SentencePieceProcessor(str(path))


@pytest.fixture(name="driver")
def driver_fixture():
    with Driver() as running:
        yield running


def write_json(path, value):
    path.write_text(json.dumps(value))
    return path
