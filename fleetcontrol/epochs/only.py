"""A record's `only`: the part of its scope that it names."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from django.utils.functional import cached_property

from fleetcontrol.audit.chain import digest
from fleetcontrol.guard.narrowing import ACTION_KEYS, KINDS, Actions
from fleetcontrol.validation.refusals import Invalid
from fleetcontrol.validation.text import checked_labels, checked_name, did_you_mean, mask_secrets

KEYS = ("workers", "labels", *ACTION_KEYS)
MAX_NAMES = 1000
_SPELLED_OUT = 5


class Member(Protocol):
    """What a narrow record looks at in a worker."""

    @property
    def worker_id(self) -> str: ...
    @property
    def labels(self) -> Mapping[str, str]: ...
    @property
    def forebears(self) -> Sequence[Any]: ...
    @property
    def is_gateway(self) -> bool: ...


def lineage(worker: Member) -> Sequence[Any]:
    """The id and the labels of each of its ancestors, and its own."""
    return (*worker.forebears, (worker.worker_id, worker.labels))


def percentile(worker_id: str) -> int:
    """From 0 to 99, and the same for good: a pause spares the workers below its `spare_percent`."""
    return int.from_bytes(hashlib.sha256(worker_id.encode()).digest()[:8]) % 100


@dataclass(frozen=True)
class Only:
    """Names are kept as they were typed. All but workers' ids match in any letter case."""

    workers: tuple[str, ...] = ()
    labels: tuple[tuple[str, str], ...] = ()
    kinds: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()
    side_effects: bool = False

    @classmethod
    def parse(cls, given: object) -> "Only":
        """From what a caller sent. Nothing in it is passed over, since that would halt or resume something else."""
        if given is None:
            return WHOLE
        if not isinstance(given, dict):
            raise _invalid(f"Give an object, with any of: {', '.join(KEYS)}.")
        for key in given.keys() - KEYS:
            raise _invalid(f"There is no key {key[:50]!r}. {did_you_mean(key[:50], KEYS) or _use(KEYS)}")
        if not isinstance(side_effects := given.get("side_effects", False), bool):
            raise _invalid("For side_effects, give true or leave it out.")
        only = cls(
            _names(given, "workers"),
            _labels(given),
            tuple(dict.fromkeys(map(_kind, _names(given, "kinds")))),
            tuple(map(mask_secrets, _names(given, "tools"))),
            side_effects,
        )
        if not only:
            raise _invalid("It names nothing. For the whole scope, leave it out.")
        return only

    @classmethod
    def stored(cls, only: Mapping[str, Any] | None) -> "Only":
        """From `as_json`."""
        if not only:
            return WHOLE
        names = {key: tuple(only.get(key, ())) for key in ("workers", "kinds", "tools")}
        return cls(labels=tuple(sorted(only.get("labels", {}).items())), side_effects="side_effects" in only, **names)

    def __bool__(self) -> bool:
        return any(getattr(self, key) for key in KEYS)

    def as_json(self) -> dict[str, Any] | None:
        given = {"workers": list(self.workers), "labels": dict(self.labels), "kinds": list(self.kinds)}
        given |= {"tools": list(self.tools)}
        return {key: value for key, value in (*given.items(), ("side_effects", self.side_effects)) if value} or None

    @cached_property
    def key(self) -> str:
        """The same for all that name the same things, and empty for the whole scope."""
        named: Sequence[Any] = (self.workers, self.folded_labels, self.actions.kinds, self.actions.tools)
        return digest([*map(sorted, named), self.side_effects]) if self else ""

    @cached_property
    def actions(self) -> Actions:
        return Actions.of(self.as_json() or {})

    @cached_property
    def folded_labels(self) -> tuple[tuple[str, str], ...]:
        return tuple((key, value.casefold()) for key, value in self.labels)

    @cached_property
    def _ids(self) -> frozenset[str]:
        return frozenset(self.workers)

    def names(self, worker: Member) -> bool:
        """Never a gateway, whose own halt would hold all its agents."""
        if not self or worker.is_gateway:
            return not self
        family = lineage(worker)
        return (not self.workers or any(name in self._ids for name, _ in family)) and any(
            all(labels.get(key, "").casefold() == value for key, value in self.folded_labels) for _, labels in family
        )

    def __str__(self) -> str:
        """Such as "send actions of workers with version=1.4.2"."""
        who = " with ".join(filter(None, (_some("worker", self.workers) or "workers", self.spelled_labels)))
        what = " ".join(self._action_words())
        return f"{what} of {who}" if what and (self.workers or self.labels) else what or who

    @property
    def spelled_labels(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.labels)

    def _action_words(self) -> Iterator[str]:
        if self.kinds:
            yield f"{' and '.join(self.kinds)} actions"
        if self.tools:
            yield f"{'that call' if self.kinds else 'calls of'} {_some('tool', self.tools)}"
        if self.side_effects:
            yield "with side effects" if self.kinds or self.tools else "side effects"


WHOLE = Only()


def _invalid(message: str) -> Invalid:
    return Invalid(message, field="only")


def _use(names: Sequence[str]) -> str:
    return f"Use any of: {', '.join(names)}."


def _names(given: Mapping[str, Any], key: str) -> tuple[str, ...]:
    if key not in given:
        return ()
    names = given[key]
    if not (isinstance(names, list) and 0 < len(names) <= MAX_NAMES and all(isinstance(each, str) for each in names)):
        raise _invalid(f"For {key}, give a list of 1 to {MAX_NAMES:,} names.")
    return tuple(dict.fromkeys(checked_name(each, field="only") for each in names))


def _labels(given: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    if "labels" not in given:
        return ()
    labels = given["labels"]
    if not (isinstance(labels, dict) and labels and all(isinstance(each, str) for each in labels.values())):
        raise _invalid('For labels, give an object of texts, like {"version": "1.4.2"}.')
    return tuple(sorted(checked_labels(labels, field="only").items()))


def _kind(typed: str) -> str:
    if (kind := typed.lower()) not in KINDS:
        raise _invalid(f"{typed!r} is not a kind of action. {did_you_mean(kind, KINDS) or _use(KINDS)}")
    return kind


def _some(noun: str, names: Sequence[str]) -> str:
    more = f" and {len(names) - _SPELLED_OUT:,} more" if len(names) > _SPELLED_OUT else ""
    return f"{noun}{'s' * (len(names) > 1)} {', '.join(names[:_SPELLED_OUT])}{more}" if names else ""
