"""Reads server-sent events from a stream of bytes that may be split anywhere."""

from collections.abc import AsyncIterable, AsyncIterator
from typing import NamedTuple

from lamina.bench.serving.client import RequestError

MAX_EVENT_BYTES = 2**26


class Event(NamedTuple):
    name: str  # empty for most
    data: str


async def read_events(blocks: AsyncIterable[bytes]) -> AsyncIterator[Event]:
    name = ""
    data: list[str] = []
    size = 0
    async for line in _read_lines(blocks):
        field, _, value = line.removeprefix("\ufeff").partition(":")
        value = value.removeprefix(" ")
        if field == "event":
            name = value
        elif field == "data":
            data.append(value)
            size += len(line)
            _check_size(size)
        elif field == "error":  # not in the standard, but some versions of llama.cpp send it
            yield Event("error", value)
        elif not line:
            if data:
                yield Event(name, "\n".join(data))
            name = ""
            data = []
            size = 0
    if data:  # The last event may lack its blank line.
        yield Event(name, "\n".join(data))


async def _read_lines(blocks: AsyncIterable[bytes]) -> AsyncIterator[str]:
    """A line ends in CR, LF or both. One that the stream's end cuts off is dropped."""
    line = bytearray()
    follows_cr = False
    async for block in blocks:
        unread = block.removeprefix(b"\n") if follows_cr else block
        follows_cr = block.endswith(b"\r")
        for piece in unread.splitlines(keepends=True):
            line += piece
            _check_size(len(line))
            if piece.endswith((b"\r", b"\n")):
                yield line.rstrip(b"\r\n").decode(errors="replace")
                line.clear()


def _check_size(size: int) -> None:
    if size > MAX_EVENT_BYTES:
        raise RequestError("bad stream", f"an event is longer than {MAX_EVENT_BYTES:,} bytes")
