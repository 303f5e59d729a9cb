"""The gateway's own pages: its health, and its metrics. Agents can read them, so they name no agent."""

from collections.abc import Iterator

from msgspec.json import encode
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from fleetcontrol.gateway.clients import Gateway, Page

_PREFIX = "fleetcontrol_gateway"


def pages(gateway: Gateway) -> dict[bytes, Page]:
    registry = CollectorRegistry()
    registry.register(_Collector(gateway))
    ProcessCollector(registry=registry)

    def health() -> tuple[int, str, bytes]:
        status = "draining" if gateway.draining else "ok" if gateway.agents.in_contact() else "out_of_contact"
        return 200 if status == "ok" else 503, "application/json", encode({"status": status})

    def metrics() -> tuple[int, str, bytes]:
        return 200, CONTENT_TYPE_PLAIN_0_0_4, generate_latest(registry)

    return {b"/healthz": health, b"/healthz/": health, b"/metrics": metrics, b"/metrics/": metrics}


class _Collector:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def collect(self) -> Iterator[Metric]:
        gateway, agents = self._gateway, self._gateway.agents
        reports = [agent.report(everything=True) for agent in (*agents.all(), agents.strangers)]

        def total(field: str) -> int:
            return sum(getattr(report, field) for report in reports)

        for name, meaning, value in (
            ("in_contact", "1 while the gateway holds a lease from its server.", int(agents.in_contact())),
            ("connections", "Connections from agents.", len(gateway.clients)),
            ("open", "Requests that are open, and work at providers.", total("open")),
            ("at_provider", "Work that requests have left running at providers.", total("at_provider")),
            ("waiting", "Requests that wait for a resume, or for the server.", total("waiting")),
        ):
            yield GaugeMetricFamily(f"{_PREFIX}_{name}", meaning, value)
        for name, meaning, count in (
            ("requests", "Requests that were admitted.", total("requests")),
            ("input_tokens", "Tokens sent to models.", total("input_tokens")),
            ("output_tokens", "Tokens written by models.", total("output_tokens")),
            ("usd", "Estimated cost in US dollars.", total("usd_micros") / 10**6),
            ("unpriced", "Model calls whose cost is unknown.", total("unpriced")),
        ):
            yield CounterMetricFamily(f"{_PREFIX}_{name}", meaning, count)
        errors = CounterMetricFamily(f"{_PREFIX}_errors", "Requests that were refused or cut.", labels=["code"])
        for code, count in sorted(gateway.errors.items()):
            errors.add_metric([code], count)
        yield errors
