"""`python -m braid`. PyTorch and transformers are loaded only once the arguments are known to be good."""

import argparse
import importlib.metadata
import json
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from braid.importer.errors import BadInput, summary_of
from braid.importer.options import DEFAULT_SEQUENCE, TASKS, Options


def setting(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} must be KEY=VALUE, as in attention_dropout=0.1")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m braid")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "write a transformers model as a folder for model.from"
    add = commands.add_parser("import", help=summary, description=summary).add_argument
    add("source", metavar="SOURCE", help="a folder, or a Hub name with an optional @revision")
    add("out", metavar="OUT", type=Path, help="a new folder, or an earlier import to replace")
    add("--task", choices=TASKS, help="by default, that of the model's own head")
    add("--classes", metavar="N", type=int, help="classify into N classes, with a new head if need be")
    add("--labels", metavar="A,B,…", type=labels, default=(), help="the same, with the classes' names")
    add("--seed", metavar="N", type=int, default=0, help="of a new head's weights (default: 0)")
    add(
        "--sequence",
        metavar="N",
        type=int,
        help=f"the most that model.sequence may be (default: the model's limit, up to {DEFAULT_SEQUENCE})",
    )
    add("--image-size", metavar="N", type=int, help="the images' side (default: the preprocessor's)")
    add(
        "--set",
        metavar="KEY=VALUE",
        type=setting,
        action="append",
        default=[],
        help="change a value of config.json, such as a dropout rate; VALUE is JSON or plain text",
    )
    return parser


def labels(text: str) -> list[str]:
    return [label.strip() for label in text.split(",")]


def require_transformers() -> None:
    try:
        found = importlib.metadata.version("transformers")
    except importlib.metadata.PackageNotFoundError:
        found = None
    if found is None or int(found.split(".")[0]) < 5:
        raise BadInput(
            f"importing needs transformers 5 or later, but {found or 'none'} is installed; "
            "run `pip install --upgrade transformers`"
        )


def run_import(arguments: argparse.Namespace) -> str:
    options = Options(
        task=arguments.task,
        classes=arguments.classes,
        labels=arguments.labels,
        sequence=arguments.sequence,
        image_size=arguments.image_size,
        settings=dict(arguments.set),
        seed=arguments.seed,
    )
    require_transformers()
    # The report has what matters of transformers' warnings.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from braid.exporter.errors import ExportError
    from braid.importer.command import import_model

    try:
        return import_model(arguments.source, arguments.out, options)
    except ExportError as error:
        raise BadInput(f"cannot import {arguments.source}: {error}") from error
    except (BadInput, OSError):
        raise
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        raise BadInput(
            f"cannot import {arguments.source}: {type(error).__name__}: {summary_of(error)}\n"
            "  Check its config.json. `python -X dev -m braid import` shows where this happened."
        ) from error


def printable(text: str) -> str:
    """Names in a model's files must not act on the terminal."""
    return "".join(
        letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in text
    )


def main(words: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(words)
    try:
        print(printable(run_import(arguments)))
    except (BadInput, OSError) as error:
        print(printable(f"braid: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that a partial folder is removed.
    sys.exit(main())
