"""The kinds of channel. A URL belongs to the first kind that accepts it."""

from fleetcontrol.notifications.kinds.botnet import Botnet
from fleetcontrol.notifications.kinds.kind import Kind
from fleetcontrol.notifications.kinds.services import PagerDuty, Service
from fleetcontrol.notifications.kinds.webhook import Webhook

KINDS: dict[str, Kind] = {"botnet": Botnet(), "pagerduty": PagerDuty(), "apprise": Service(), "webhook": Webhook()}
