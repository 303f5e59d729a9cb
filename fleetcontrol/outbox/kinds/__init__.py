"""The kinds of channel. A URL belongs to the first kind that accepts it."""

from fleetcontrol.outbox.kinds.botnet import Botnet
from fleetcontrol.outbox.kinds.kind import Kind
from fleetcontrol.outbox.kinds.services import PagerDuty, Service
from fleetcontrol.outbox.kinds.webhook import Webhook

KINDS: dict[str, Kind] = {"botnet": Botnet(), "pagerduty": PagerDuty(), "apprise": Service(), "webhook": Webhook()}
