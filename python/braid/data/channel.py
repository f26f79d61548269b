"""Messages to and from a rank, and the wording of errors in them."""

import contextlib
import json
import os
import socket
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MAX_MESSAGE_BYTES = 64 * 1024
MAX_ERROR_CHARACTERS = 8000


class Refusal(Exception):
    """Why a dataset or a sample cannot be used. The text completes a sentence that starts with its name."""


@dataclass
class Request:
    content: dict[str, Any]
    descriptors: list[int]


class Channel:
    """One end of a Unix socket, on which each packet is a JSON object."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # Whatever default timeout a user's code has set.
        self.socket = end

    def send(self, message: dict[str, Any]) -> None:
        """Does nothing if the rank has gone."""
        packet = json.dumps(message, ensure_ascii=False).encode(errors="replace")
        with contextlib.suppress(ConnectionError):
            self.socket.send(packet, socket.MSG_NOSIGNAL)

    def receive(self) -> Request | None:
        """Waits for a request. There is none once the rank has gone."""
        try:
            packet, descriptors, _, _ = socket.recv_fds(self.socket, MAX_MESSAGE_BYTES, 2)
        except ConnectionError:
            return None
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return Request(json.loads(packet), descriptors) if packet else None

    def stop_sending(self) -> None:
        self.socket.shutdown(socket.SHUT_WR)

    def shut_down(self) -> None:
        """Unlike closing, this also ends the copies that other processes have."""
        self.socket.shutdown(socket.SHUT_RDWR)


def describe_exception(error: BaseException) -> str:
    """For {"error"}: a refusal's text, or the traceback from the user's first frame on."""
    if isinstance(error, Refusal):
        return shortened(str(error))
    report = traceback.TracebackException.from_exception(error)
    while report.stack and is_own_frame(report.stack[0]):
        del report.stack[0]
    return shortened("raised an exception:\n" + "".join(report.format()).rstrip())


def is_own_frame(frame: traceback.FrameSummary) -> bool:
    return Path(frame.filename).parent == Path(__file__).parent or "importlib" in frame.filename


def shortened(text: str) -> str:
    half = MAX_ERROR_CHARACTERS // 2
    return text if len(text) <= MAX_ERROR_CHARACTERS else f"{text[:half]}\n…\n{text[-half:]}"
