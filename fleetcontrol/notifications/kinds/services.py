"""Slack, Teams, e-mail, PagerDuty and the rest, through Apprise, which is slow to load and so is imported late."""

import logging
import re
import threading
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from fleetcontrol.destinations.limits import Endpoint, is_limited, proxies
from fleetcontrol.guard.outbound import bad_settings
from fleetcontrol.jobs.runner import Failed
from fleetcontrol.notifications.kinds.kind import Kind, scheme_of
from fleetcontrol.notifications.kinds.webhook import post_to
from fleetcontrol.notifications.models import Channel, Delivery, Tone
from fleetcontrol.validation.refusals import Invalid

if TYPE_CHECKING:
    from apprise import NotifyBase

_ON_THIS_MACHINE = re.compile(r"blink1|cupss?|dbus|gio|glib|gnome|kde|macosx|qt|syslog|vapid|windows")
_SURELY_A_HOST = re.compile(r"[.:]|^localhost$|^[0-9]+$", re.IGNORECASE)
_NAMES_A_FILE = re.compile(r"attach|keyfile|subfile|template|pgp.*")
# For these, `template` is an id at the provider.
_REMOTE_TEMPLATES = {"awswhatsapp", "gupshup", "kaleyra", "onesignal", "pushplus", "sendgrid", "sendpulse", "whatsapp"}
# Their own https:// addresses can be pasted as they are. Any other is a webhook.
_PASTED = {"discord", "gchat", "slack", "workflow", "workflows", "wxteams"}
# These open incidents and wake people, so they get no mere news. With each, the option that names an incident.
_PAGERS = {
    **dict.fromkeys(("firehydrant", "goalert", "goalerts", "ilert", "incidentio", "opsimate", "opsimates"), "dedup"),
    **dict.fromkeys(("pagerduty", "squadcast"), "dedup"),
    **dict.fromkeys(("jira", "opsgenie"), "alias"),
    **dict.fromkeys(("splunk", "victorops"), "entity_id"),
    "pagertree": "thirdparty",
    "signl4": "external_id",
}
# A URL could otherwise turn an alarm into a note, an acknowledgement or a resolve.
_BY_TONE_ALONE = {"action": "map", "mapping": None, "status": None}
_TYPES = {Tone.NEWS: "info", Tone.ALARM: "failure", Tone.RESOLVED: "success"}
# Apprise loads its services on first use, and shows other threads half of them meanwhile.
_loading = threading.Lock()


class Service(Kind):
    def takes(self, channel: Channel, tone: Tone) -> bool:
        return tone != Tone.NEWS or channel.scheme not in _PAGERS

    def accept(self, url: str) -> str | None:
        options = _options(url)
        if url.lower().startswith(("http://", "https://")) and options.get("schema") not in _PASTED:
            return None
        return str(_service(url, options).service_name)

    def endpoints(self, url: str) -> list[Endpoint]:
        """Many services have a token where a host would be, and looking that up would give it away."""
        if scheme_of(url).startswith("xmpp"):
            # It connects on a thread of its own, which no limit follows.
            raise Invalid("Only an admin of '*' can add an XMPP channel.", field="url")
        service = _service(url, _options(url))
        host = str(getattr(service, "smtp_host", "") or service.host or "").strip("[]")
        forms = ["{host}" in template for template in map(str, service.templates)]
        is_a_host = any(forms) and (all(forms) or service.port or _SURELY_A_HOST.search(host))
        return [(host, service.port)] if is_a_host else []

    def send(self, channel: Channel, delivery: Delivery) -> None:
        import apprise

        try:
            service = _service(channel.url, _options_for(channel, delivery))
        except Invalid as refusal:
            raise Failed(refusal.message) from None
        # Through a proxy, no connection would show where a redirect leads.
        service.redirects = service.redirects and not (is_limited() and any(proxies()))
        if delivery.tone == Tone.RESOLVED and (scheme := channel.scheme) in ("jira", "opsgenie"):
            _close_alert(scheme, service, f"{delivery.title}\n{delivery.body}")
            return
        tone = _TYPES[Tone(delivery.tone)]
        with apprise.Apprise(service).notify(delivery.body, delivery.title, tone, body_format="text") as result:
            # Read to its end: a half-read log keeps a lock, on which any thread that collects it would wait for ever.
            causes = [entry.message for each in result for entry in each.logs()]
            if not result:
                cause = causes[0] if causes else "The service did not take it. Check the URL's tokens and targets."
                raise Failed(cause + bad_settings())


class PagerDuty(Service):
    """PagerDuty through Apprise. Its channels are stored as a kind of their own."""

    def accept(self, url: str) -> str | None:
        return super().accept(url) if scheme_of(url) == "pagerduty" else None


def _options_for(channel: Channel, delivery: Delivery) -> dict[str, Any]:
    # Unless told, Apprise sends a message whole, and a service with a limit refuses the long ones: the alarms.
    options = {"overflow": "truncate"} | _options(channel.url)
    if (naming := _PAGERS.get(channel.scheme)) is None:
        return options
    # The channel's time of birth keeps apart the incidents of installations that share a service.
    incident = f"fleetcontrol:{channel.created_at:%y%m%d%H%M%S%f}:{delivery.thread}"
    # The link comes last in the text, which may be cut.
    link = options.get("click") or delivery.data.get("link")
    return options | _BY_TONE_ALONE | {naming: incident, "click": link}


def _close_alert(scheme: str, service: Any, note: str) -> None:
    """Apprise closes only an alert that it remembers opening, and otherwise sends nothing and reports success."""
    from apprise.plugins.jira import JIRA_API_LOOKUP
    from apprise.plugins.opsgenie import OPSGENIE_API_LOOKUP

    alerts = (JIRA_API_LOOKUP if scheme == "jira" else OPSGENIE_API_LOOKUP)[service.region_name]
    status = post_to(
        f"{alerts}/{quote(service.alias, safe='')}/close?identifierType=alias",
        json={"source": "fleetcontrol", "note": note},
        headers={"authorization": f"GenieKey {service.apikey}"},
    )
    if not 200 <= status < 300:
        raise Failed(f"It answered with status {status}.")


def _options(url: str) -> dict[str, Any]:
    from apprise.plugins import url_to_dict

    with _loading:
        try:
            return url_to_dict(url) or {}  # type: ignore[no-untyped-call]
        except Exception:
            return {}


def _service(url: str, options: dict[str, Any]) -> "NotifyBase":
    import apprise

    scheme = scheme_of(url)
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
