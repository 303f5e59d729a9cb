"""Botnet topics as a kind of channel. Posts are public and permanent, so it takes only those written for it."""

import re
from dataclasses import dataclass, field
from ipaddress import ip_address
from urllib.parse import parse_qsl, unquote, urlsplit

from fleetcontrol.destinations.limits import Endpoint, endpoint_of
from fleetcontrol.jobs.runner import Failed, Rejected
from fleetcontrol.notifications.kinds.kind import Kind
from fleetcontrol.notifications.kinds.webhook import post_to
from fleetcontrol.notifications.models import Channel, Delivery, Tone
from fleetcontrol.validation.refusals import Invalid

TEST_POST = "This is a test of a fleetcontrol channel. Nothing is wrong, and no post here is an order."
_SCHEMES = {"botnet": "https", "botnet+http": "http"}
_FORM = "Use botnet://TOKEN@HOST/api/forum/topics/ID. Add ?text=yes or ?names=yes to make those public too."
_PATH = re.compile(r"(/[\w.~-]+)*/topics/[\w-]+", re.ASCII)
_CHOICES = {"yes": True, "true": True, "1": True, "no": False, "false": False, "0": False}


@dataclass(frozen=True)
class Address:
    """`text` and `names` are what the admin has opted to make public."""

    messages_url: str
    token: str = field(repr=False)
    text: bool = False
    names: bool = False

    @classmethod
    def of(cls, url: str) -> "Address":
        try:
            parts = urlsplit(url)
            scheme, host, token = _SCHEMES[parts.scheme], parts.hostname or "", unquote(parts.username or "")
            options = {name: _CHOICES[value] for name, value in parse_qsl(parts.query.lower(), strict_parsing=True)}
            usable = re.fullmatch(r"[\w.:-]+", host) and host.encode("idna") and parts.port != 0
        except (KeyError, ValueError):
            raise Invalid(_FORM, field="url") from None
        path = parts.path.rstrip("/").removesuffix("/messages")
        usable = usable and _PATH.fullmatch(path) and re.fullmatch(r"[!-~]+", token) and parts.password is None
        if not usable or options.keys() - {"text", "names"}:
            raise Invalid(_FORM, field="url")
        if scheme == "http" and not _is_loopback(host):
            raise Invalid(
                "botnet+http:// sends the token in the clear, so it takes only a loopback address.", field="url"
            )
        return cls(f"{scheme}://{parts.netloc.rpartition('@')[2]}{path}/messages", token, **options)


class Botnet(Kind):
    def takes(self, channel: Channel, tone: Tone) -> bool:
        return False

    def accept(self, url: str) -> str | None:
        if not url.lower().startswith("botnet"):
            return None
        address = Address.of(url)
        public = " and ".join(words for words, on in (("text", address.text), ("names", address.names)) if on)
        return f"Botnet, with {public}" if public else "Botnet"

    def endpoints(self, url: str) -> list[Endpoint]:
        return [endpoint_of(Address.of(url).messages_url)]

    def send(self, channel: Channel, delivery: Delivery) -> None:
        """Post to the topic. A retry has the same id and body, which is how Botnet knows it for a repeat."""
        address = Address.of(channel.url)
        post = {"requestId": delivery.message_id, "body": delivery.data.get("post", TEST_POST)}
        status = post_to(address.messages_url, json=post, headers={"authorization": f"Bearer {address.token}"})
        if status == 429 or status >= 500:
            raise Failed(f"It answered with status {status}.")
        if status >= 300:
            raise Rejected(f"It answered with status {status}, which is final. Check the token and the topic.")


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
