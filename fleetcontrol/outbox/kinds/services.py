"""Slack, Teams, e-mail, PagerDuty and the rest, through Apprise, which is slow to load and so is imported late."""

import logging
import re
import threading
from typing import TYPE_CHECKING, Any

from fleetcontrol.guard._outbound import bad_settings
from fleetcontrol.outbox.errands import Failed
from fleetcontrol.outbox.kinds.kind import Kind
from fleetcontrol.outbox.models import Channel, Delivery, Tone
from fleetcontrol.refusals import Invalid

if TYPE_CHECKING:
    from apprise import NotifyBase

_ON_THIS_MACHINE = re.compile(r"blink1|cupss?|dbus|gio|glib|gnome|kde|macosx|qt|syslog|vapid|windows")
_NAMES_A_FILE = re.compile(r"attach|keyfile|subfile|template|pgp.*")
# For these, `template` is an id at the provider.
_REMOTE_TEMPLATES = {"awswhatsapp", "gupshup", "kaleyra", "onesignal", "pushplus", "sendgrid", "sendpulse", "whatsapp"}
# Their own https:// addresses can be pasted as they are. Any other is a webhook.
_PASTED = {"discord", "gchat", "slack", "workflow", "workflows", "wxteams"}
_TYPES = {Tone.NEWS: "info", Tone.ALARM: "failure", Tone.RESOLVED: "success"}
# Apprise loads its services on first use, and shows other threads half of them meanwhile.
_loading = threading.Lock()


class Service(Kind):
    def accept(self, url: str) -> str | None:
        options = _options(url)
        if url.lower().startswith(("http://", "https://")) and options.get("schema") not in _PASTED:
            return None
        return str(_service(url, options).service_name)

    def send(self, channel: Channel, delivery: Delivery) -> None:
        import apprise

        try:
            service = _service(channel.url, _options(channel.url) | self._overrides(delivery))
        except Invalid as refusal:
            raise Failed(refusal.message) from None
        tone = _TYPES[Tone(delivery.tone)]
        with apprise.Apprise(service).notify(delivery.body, delivery.title, tone, body_format="text") as result:
            # Read to its end: a half-read log keeps a lock, on which any thread that collects it would wait for ever.
            causes = [entry.message for each in result for entry in each.logs()]
            if not result:
                cause = causes[0] if causes else "The service did not take it. Check the URL's tokens and targets."
                raise Failed(cause + bad_settings())

    def _overrides(self, delivery: Delivery) -> dict[str, Any]:
        return {}


class PagerDuty(Service):
    """Whatever it is sent opens an incident and wakes someone, so it gets no mere news."""

    tones = (Tone.ALARM, Tone.RESOLVED)

    def accept(self, url: str) -> str | None:
        return super().accept(url) if url.lower().startswith("pagerduty://") else None

    def _overrides(self, delivery: Delivery) -> dict[str, Any]:
        # The channel's time of birth keeps apart the incidents of installations that share a service.
        assert delivery.channel
        return {
            "action": "map",
            "dedup": f"fleetcontrol:{delivery.channel.created_at:%y%m%d%H%M%S%f}:{delivery.thread}",
        }


def _options(url: str) -> dict[str, Any]:
    from apprise.plugins import url_to_dict

    with _loading:
        try:
            return url_to_dict(url) or {}  # type: ignore[no-untyped-call]
        except Exception:
            return {}


def _service(url: str, options: dict[str, Any]) -> "NotifyBase":
    import apprise

    scheme = url.partition("://")[0].lower()
    if _ON_THIS_MACHINE.fullmatch(scheme):
        raise Invalid(f"{scheme}:// acts on the server's own machine, so it cannot be a channel.", field="url")
    for name in options.get("qsd") or ():
        if _NAMES_A_FILE.fullmatch(name) and not (name == "template" and scheme in _REMOTE_TEMPLATES):
            raise Invalid("Leave out templates, attachments and key files: they are read from the server.", field="url")
    if options.get("optional"):
        raise Invalid("Leave out 'optional': it reports a failed message as delivered.", field="url")
    # On the caller's thread: a few services that hang would fill the small pool that Apprise shares between all.
    asset = apprise.AppriseAsset(app_id="fleetcontrol", async_mode=False, service_timeout=0)
    service = apprise.Apprise.instantiate(options, asset) if options else None
    if service is None or not service.enabled:
        raise Invalid(
            "Apprise cannot use this URL: its scheme is unknown, a part is missing or malformed, or the service needs "
            "a package that is not installed. It should look like slack://TokenA/TokenB/TokenC.",
            field="url",
        )
    return service


def _keep_only_the_gist(record: logging.LogRecord) -> bool:
    """Apprise's log quotes URLs, so no handler may see its own words."""
    words = record.getMessage()
    record.args, record.exc_info = (), None
    if status := re.search(r"error=([1-5]\d\d)\b", words):
        record.msg = f"It answered with status {status[1]}."
    elif "connection" in words.lower():
        record.msg = "Cannot connect, log in or get an answer. Check its host, port and password."
    else:
        return False
    return record.levelno >= logging.WARNING


logging.getLogger("apprise").addFilter(_keep_only_the_gist)
