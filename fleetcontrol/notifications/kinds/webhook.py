"""Webhooks, signed by the Standard Webhooks scheme."""

import base64
import json
import secrets
from typing import Any

import httpx
import standardwebhooks
from django.utils import timezone

from fleetcontrol.audit.chain import rfc3339
from fleetcontrol.destinations.limits import Endpoint, endpoint_of
from fleetcontrol.guard.outbound import BadSetting, http_client
from fleetcontrol.jobs.runner import Failed
from fleetcontrol.notifications.kinds.kind import TIMEOUT_SECONDS, Kind
from fleetcontrol.notifications.models import Channel, Delivery
from fleetcontrol.validation.refusals import Invalid


class Webhook(Kind):
    def accept(self, url: str) -> str | None:
        if not url.lower().startswith(("http://", "https://")):
            return None
        try:
            parsed = httpx.URL(url)
            usable = parsed.host and "%" not in parsed.host and (parsed.port is None or 0 < parsed.port < 65536)
        except (httpx.InvalidURL, ValueError):
            usable = False
        if not usable or " " in url:
            raise Invalid("A webhook's URL needs a host, a valid port if it has one, and no spaces.", field="url")
        return "Webhook"

    def endpoints(self, url: str) -> list[Endpoint]:
        parsed = httpx.URL(url)
        return [endpoint_of(f"{parsed.scheme}://{parsed.netloc.decode()}")]

    def new_secret(self) -> str:
        return "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()

    def send(self, channel: Channel, delivery: Delivery) -> None:
        body, now = _payload(delivery), timezone.now()
        headers = {
            "content-type": "application/json",
            "user-agent": "fleetcontrol",
            "webhook-id": delivery.message_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": standardwebhooks.Webhook(channel.secret).sign(delivery.message_id, now, body),
        }
        if not 200 <= (status := post_to(channel.url, content=body, headers=headers)) < 300:
            raise Failed(f"It answered with status {status}.")


def post_to(url: str, **request: Any) -> int:
    """The answer's status. It is streamed, so that its body is never read."""
    try:
        with http_client(timeout=TIMEOUT_SECONDS) as client, client.stream("POST", url, **request) as answer:
            return answer.status_code
    except BadSetting as error:
        raise Failed(str(error)) from None
    except httpx.TimeoutException:
        raise Failed(f"No answer within {TIMEOUT_SECONDS} seconds.") from None
    except httpx.ConnectError:
        raise Failed("Cannot connect. Check its host, port and certificate.") from None
    except httpx.HTTPError as error:
        raise Failed(f"The connection broke ({type(error).__name__}).") from None


def _payload(delivery: Delivery) -> str:
    payload = {
        "id": delivery.message_id,
        "type": delivery.event,
        "timestamp": rfc3339(delivery.created_at),
        "title": delivery.title,
        "text": f"{delivery.title}\n{delivery.body}",
        "data": delivery.data,
        "checkpoint": delivery.checkpoint,
    }
    return json.dumps(payload, sort_keys=True)
