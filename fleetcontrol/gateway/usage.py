"""Tokens and their cost: reading each provider's counts, estimating what it never told, and pricing them."""

from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

from genai_prices import Usage
from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, Provider

from fleetcontrol.gateway.settings import Route

Counts = dict[str, int]  # By the names that genai-prices uses.

CHARACTERS_A_TOKEN = 4
TOKENS_AN_ATTACHMENT = 1000
TOKENS_A_SECOND = 50
LONGEST_MODEL = 200
LONG_PROMPT = 30_000  # No model's price rises for a prompt of fewer tokens.
MOST_PENDING = 1000
_SAMPLE_EVERY, _SAMPLE = 4096, 512
_PROVIDER_IDS = {"openai": "openai", "anthropic": "anthropic", "gemini": "google"}


# What decides a call's price, beside its counts: the route, the model, and a tier such as "batch" or "flex".
Rate = tuple[Route, str, str]


class Totals:
    """What one agent has used since this process started. The figures are as of the last `settle`."""

    def __init__(self) -> None:
        self.input_tokens = self.output_tokens = self.unpriced = 0
        self.usd = Decimal(0)
        self._pending: dict[Rate, list[Counts]] = {}

    def add(self, rate: Rate, counts: Counts) -> None:
        """Count one model call. With no counts, it is unpriced."""
        if not counts:
            self.unpriced += 1
        elif counts.get("input_tokens", 0) >= LONG_PROMPT:
            self._price(rate, [counts])
        elif calls := self._pending.get(rate):
            calls.append(counts)
            if len(calls) >= MOST_PENDING:
                self._price(rate, self._pending.pop(rate))
        else:
            if len(self._pending) >= MOST_PENDING:
                self.settle()
            self._pending[rate] = [counts]

    def settle(self) -> None:
        while self._pending:
            self._price(*self._pending.popitem())

    def _price(self, rate: Rate, calls: list[Counts]) -> None:
        """Pricing takes longer than relaying, so calls with short prompts are priced together."""
        (route, name, tier), cost = rate, Decimal(0)
        counts = {unit: sum([each.get(unit, 0) for each in calls]) for unit in set().union(*calls)}
        self.input_tokens += (tokens := counts.get("input_tokens", 0))
        self.output_tokens += counts.get("output_tokens", 0)
        if found := _model(route, name):
            (provider, model), context = found, dict.fromkeys(("service_tier", "processing", "speed"), tier)
            # The sum of many calls must not be taken for one long prompt. Halving is exact.
            parts = 2 ** (tokens // LONG_PROMPT).bit_length() if len(calls) > 1 or tier == "batch" else 1
            with suppress(ValueError):  # Counts that contradict each other.
                part = Usage(**{unit: Decimal(count) / parts for unit, count in counts.items()})
                cost = parts * model.calc_price(part, provider, price_context=context).total_price
                if parts != len(calls):  # Some models have a fee for each request.
                    cost += (len(calls) - parts) * model.calc_price(Usage(), provider).total_price
        self.usd += cost
        self.unpriced += 0 if cost else len(calls)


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
    encoded = attachments = 0
    place = _SAMPLE_EVERY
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
    counts = {
        "input_tokens": usage.get("prompt_tokens") or usage.get("input_tokens"),
        "output_tokens": usage.get("completion_tokens") or usage.get("output_tokens"),
    }
    if inputs := usage.get("prompt_tokens_details") or usage.get("input_tokens_details"):
        counts["cache_read_tokens"] = inputs.get("cached_tokens")
        counts["cache_write_tokens"] = inputs.get("cache_write_tokens")
        counts["input_audio_tokens"] = inputs.get("audio_tokens")
        counts["input_image_tokens"] = inputs.get("image_tokens")
    if outputs := usage.get("completion_tokens_details") or usage.get("output_tokens_details"):
        counts["output_audio_tokens"] = outputs.get("audio_tokens")
        counts["output_image_tokens"] = outputs.get("image_tokens")
    return counts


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
