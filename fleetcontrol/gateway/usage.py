"""Tokens and their cost: reading each provider's counts, estimating what it never told, and pricing them."""

from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from genai_prices import Usage
from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, Provider

from fleetcontrol.gateway.settings import Route

Counts = dict[str, int]  # By the names that genai-prices uses.

CHARACTERS_A_TOKEN = 4
TOKENS_AN_ATTACHMENT = 1000
TOKENS_A_SECOND = 50
LONGEST_MODEL = 200
# Pricing takes longer than relaying, so calls are priced together. No model's higher tier starts below this.
MOST_PRICED_AT_ONCE = 30_000
_SAMPLE_EVERY, _SAMPLE = 4096, 512
_PROVIDER_IDS = {"openai": "openai", "anthropic": "anthropic", "gemini": "google"}


class Rate(NamedTuple):
    """What decides a call's price, beside its counts."""

    route: Route
    model: str
    tier: str  # "batch", "flex", "priority", "fast" or the like.


class Totals:
    """What one agent has used since this process started."""

    def __init__(self) -> None:
        self.input_tokens = self.output_tokens = self.unpriced = 0
        self.usd = Decimal(0)
        self._pending: dict[Rate, Counts] = {}

    def add(self, rate: Rate, counts: Counts) -> None:
        """Count one model call. With no counts, it is unpriced."""
        if not counts:
            self.unpriced += 1
            return
        tokens = counts.get("input_tokens", 0)
        self.input_tokens += tokens
        self.output_tokens += counts.get("output_tokens", 0)
        if (batch := self._pending.get(rate)) and batch.get("input_tokens", 0) + tokens < MOST_PRICED_AT_ONCE:
            for name, count in counts.items():
                batch[name] = batch.get(name, 0) + count
            batch["calls"] += 1
        else:
            if batch:
                self._price(rate, batch)
            self._pending[rate] = {**counts, "calls": 1}

    def settle(self) -> None:
        """Bring `usd` and `unpriced` up to date."""
        while self._pending:
            self._price(*self._pending.popitem())

    def _price(self, rate: Rate, counts: Counts) -> None:
        calls, cost = counts.pop("calls"), Decimal(0)
        if found := _model(rate.route, rate.model):
            provider, model = found
            context = dict.fromkeys(("service_tier", "processing", "speed"), rate.tier)
            # A provider's batch is many calls, whose sum must not reach the price of one long prompt.
            parts = (
                2 ** (counts.get("input_tokens", 0) // MOST_PRICED_AT_ONCE).bit_length() if rate.tier == "batch" else 1
            )
            with suppress(ValueError):  # Counts that contradict each other.
                part = Usage(**{name: Decimal(count) / parts for name, count in counts.items()})
                cost = parts * model.calc_price(part, provider, price_context=context).total_price
                cost += (calls - 1) * model.calc_price(Usage(), provider).total_price  # A fee for each request.
        self.usd += cost
        self.unpriced += 0 if cost else calls


def load_prices() -> None:
    """Read the bundled prices now, and not in the middle of a request."""
    get_snapshot()


@lru_cache(maxsize=1024)
def _model(route: Route, name: str) -> tuple[Provider, ModelInfo] | None:
    prices = get_snapshot()
    try:
        provider = prices.find_provider(None, None, str(route.url))
    except LookupError:
        provider = prices.find_provider(None, _PROVIDER_IDS[route.kind], None)
    model = provider.find_model(name.lower().removeprefix("models/"), all_providers=prices.providers)
    return (provider, model) if model else None


def estimate_input(body: bytes) -> int:
    """The tokens in a request, where each long run of base64 counts as one attachment."""
    encoded = attachments = place = 0
    while place + _SAMPLE <= len(body):
        if body[place : place + _SAMPLE].translate(None, b"+/").isalnum():
            start, place = body.rfind(b'"', 0, place), body.find(b'"', place) % len(body)
            encoded, attachments = encoded + place - start, attachments + 1
        place += _SAMPLE_EVERY
    return (len(body) - encoded) // CHARACTERS_A_TOKEN + attachments * TOKENS_AN_ATTACHMENT


def read_counts(reader: Callable[[Any], dict[str, Any]], usage: object) -> Counts:
    """What `reader` makes of a provider's usage, which may be garbage."""
    try:
        return {name: count for name, count in reader(usage).items() if type(count) is int and 0 < count < 10**12}
    except (AttributeError, TypeError):
        return {}


def openai_counts(usage: Any) -> dict[str, Any]:
    inputs = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    outputs = usage.get("completion_tokens_details") or usage.get("output_tokens_details") or {}
    return {
        "input_tokens": usage.get("prompt_tokens") or usage.get("input_tokens"),
        "output_tokens": usage.get("completion_tokens") or usage.get("output_tokens"),
        "cache_read_tokens": inputs.get("cached_tokens"),
        "cache_write_tokens": inputs.get("cache_write_tokens"),
        "input_audio_tokens": inputs.get("audio_tokens"),
        "input_image_tokens": inputs.get("image_tokens"),
        "output_audio_tokens": outputs.get("audio_tokens"),
        "output_image_tokens": outputs.get("image_tokens"),
    }


def anthropic_counts(usage: Any) -> dict[str, Any]:
    def total(name: str) -> int:
        # Compaction is counted only in the iterations.
        return sum(part.get(name) or 0 for part in usage.get("iterations") or [usage])

    read, written = total("cache_read_input_tokens"), total("cache_creation_input_tokens")
    return {
        "input_tokens": total("input_tokens") + read + written,
        "output_tokens": total("output_tokens"),
        "cache_read_tokens": read,
        "cache_write_tokens": written,
        "cache_write_1h_tokens": (usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens"),
        "web_searches": (usage.get("server_tool_use") or {}).get("web_search_requests"),
    }


def gemini_counts(usage: Any) -> dict[str, Any]:
    def of(details: str, modality: str) -> int:
        return sum(part.get("tokenCount", 0) for part in usage.get(details) or () if part.get("modality") == modality)

    return {
        "input_tokens": usage.get("promptTokenCount", 0) + usage.get("toolUsePromptTokenCount", 0),
        "output_tokens": usage.get("candidatesTokenCount", 0) + usage.get("thoughtsTokenCount", 0),
        "cache_read_tokens": usage.get("cachedContentTokenCount"),
        "input_audio_tokens": of("promptTokensDetails", "AUDIO"),
        "cache_audio_read_tokens": of("cacheTokensDetails", "AUDIO"),
        "output_audio_tokens": of("candidatesTokensDetails", "AUDIO"),
        "output_image_tokens": of("candidatesTokensDetails", "IMAGE"),
    }


def interaction_counts(usage: Any) -> dict[str, Any]:
    return {
        "input_tokens": (usage.get("total_input_tokens") or 0) + (usage.get("total_tool_use_tokens") or 0),
        "output_tokens": (usage.get("total_output_tokens") or 0) + (usage.get("total_thought_tokens") or 0),
        "cache_read_tokens": usage.get("total_cached_tokens"),
    }
