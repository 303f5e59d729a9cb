"""Reading a poll's query. Every valid spelling is read here: a poll that DRF held would keep one of its few threads."""

import re
from typing import NamedTuple
from urllib.parse import parse_qsl

from fleetcontrol.api.feed import FeedQuery
from fleetcontrol.front.http import Call

_PLAIN = re.compile(rb"(?:(?:after=(\d{1,15})|wait=(\d{1,9}(?:\.\d{1,20})?)|nonce=([\w-]{1,200}))(?:&|\Z)){0,3}")


class Poll(NamedTuple):
    after: int | None
    wait: float
    nonce: bytes


def read_poll(call: Call) -> Poll | None:
    if plain := _PLAIN.fullmatch(call.scope["query_string"]):
        after, wait, nonce = plain.groups(b"")
        return Poll(int(after) if after else None, float(wait or 0), nonce)
    typed = dict(parse_qsl(call.scope["query_string"].decode("latin-1"), keep_blank_values=True))
    query = FeedQuery(data={name: value for name, value in typed.items() if value.strip()})
    if not query.is_valid():
        return None
    return Poll(query.validated_data["after"], query.validated_data["wait"], query.validated_data["nonce"].encode())
