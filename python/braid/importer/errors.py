"""The importer's refusals."""

import contextlib
from collections.abc import Iterator


class BadInput(Exception):
    """A model or an option that cannot be imported. Its message is all that the user sees."""


def summary_of(error: BaseException) -> str:
    """A library's message, without the advice that follows its first paragraph."""
    paragraph = str(error).strip().split("\n\n")[0]
    return " ".join(paragraph.split())[:500] or type(error).__name__


@contextlib.contextmanager
def refusing(subject: str) -> Iterator[None]:
    """For calls into libraries that read the user's files, and raise errors of any type for bad ones."""
    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(f"{subject}: {summary_of(error)}") from error
