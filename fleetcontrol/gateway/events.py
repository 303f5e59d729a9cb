"""Server-sent events: where one ends, and what its data is."""

import re

# A carriage return before a line feed is no line end of its own.
_END = re.compile(rb"(?:\r\n|\n|\r(?!\n))(?:\r\n|\n|\r)")


def split(stream: bytes) -> tuple[list[bytes], bytes]:
    """The whole events, each with its blank line, and the bytes after them."""
    if b"\r" not in stream:
        *whole, rest = stream.split(b"\n\n")
        return [event + b"\n\n" for event in whole], rest
    whole, start = [], 0
    for end in _END.finditer(stream):
        whole.append(stream[start : (start := end.end())])
    return whole, stream[start:]


def has_end(stream: bytes) -> bool:
    return _END.search(stream) is not None


def data_of(event: bytes) -> bytes:
    return b"\n".join([line[5:] for line in event.splitlines() if line.startswith(b"data:")]).strip()
