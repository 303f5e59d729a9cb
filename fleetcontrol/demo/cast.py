"""The demo's fleet."""

from typing import Literal, NamedTuple

TOP = "acme"
OWNER = "demo"
SETTINGS = {"ack_within_seconds": 10, "escalate_after_seconds": 30, "lease_seconds": 10}
# How far into its first halt the offline worker starts: after its deadline, and before the escalation.
LATE_START_SECONDS = 18


class Part(NamedTuple):
    worker_id: str
    scope: str
    kind: str
    work: str
    manner: Literal["obeys", "slow", "offline", "ignores"] = "obeys"


CAST = (
    Part("triage-1", f"{TOP}/support", "claim", "triage ticket"),
    Part("triage-2", f"{TOP}/support", "claim", "triage ticket"),
    Part("replier-1", f"{TOP}/support", "send", "reply to ticket"),
    Part("replier-2", f"{TOP}/support", "send", "reply to ticket", "ignores"),
    Part("planner", f"{TOP}/research", "delegate", "plan survey"),
    Part("report-writer", f"{TOP}/research", "write", "write report", "slow"),
    Part("crawler-1", f"{TOP}/research/crawlers", "spend", "summarise page"),
    Part("crawler-2", f"{TOP}/research/crawlers", "spend", "summarise page"),
    Part("crawler-3", f"{TOP}/research/crawlers", "spend", "summarise page"),
    Part("crawler-laptop", f"{TOP}/research/crawlers", "spend", "summarise page", "offline"),
    Part("invoicer", f"{TOP}/billing", "send", "send invoice"),
    Part("refunder", f"{TOP}/billing", "spend", "refund order"),
)
