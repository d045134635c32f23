import asyncio

import pytest

from lamina.bench.serving import sse
from lamina.bench.serving.client import RequestError

STREAM = (
    "\ufeffdata: é\r\n\r\n: ping\n\ndata:a\r\ndata:  b\r\nid: 1\r\revent: error\ndata: \u2028\n\nerror: c\n\ndata: d\n"
)
EVENTS = [("", "é"), ("", "a\n b"), ("error", "\u2028"), ("error", "c"), ("", "d")]


def events_in(data, size):
    async def blocks():
        for start in range(0, len(data), size):
            yield data[start : start + size]

    async def read():
        return [event async for event in sse.read_events(blocks())]

    return asyncio.run(read())


@pytest.mark.parametrize("size", [1, 2, 3, 7, 1000])
def test_events_are_the_same_however_the_bytes_are_split(size):
    assert events_in(STREAM.encode(), size) == EVENTS


@pytest.mark.parametrize("endless", [b"x" * 200, b"data: x\n" * 200])
def test_an_endless_event_is_refused(monkeypatch, endless):
    monkeypatch.setattr(sse, "MAX_EVENT_BYTES", 100)
    with pytest.raises(RequestError, match="longer than 100"):
        events_in(endless, 10)
