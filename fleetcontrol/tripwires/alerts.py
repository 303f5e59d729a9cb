"""Alerts from Alertmanager and Grafana. Each firing pauses once, and a resolution resumes nothing."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from typing import Any, NamedTuple

from django.db.models import Q

from fleetcontrol.audit import bulk, clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.chain import digest
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.models import Record, State
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import Scope
from fleetcontrol.scopes.names import at_or_below, covers
from fleetcontrol.tripwires.models import Firing
from fleetcontrol.tripwires.pausing import (
    WORKERS_IN_A_RECORD,
    halts_by_worker,
    halts_in_force,
    pause,
    whole_halt,
    workers_halted_whole,
)
from fleetcontrol.validation.refusals import Invalid, Refusal
from fleetcontrol.validation.text import MAX_NAME, clean, mask_secrets
from fleetcontrol.verdicts.resumes import call_off, open_resumes
from fleetcontrol.workers.models import Worker

SCOPE_LABEL, WORKER_LABEL = "fleetcontrol_scope", "fleetcontrol_worker"
DECISION_REF = "alert"
# Anyone else's pause could be resumed unawares, and a firing pauses only once. A pause cannot follow a stop.
_ENOUGH = Q(decision_ref=DECISION_REF) | Q(state=State.STOP)
MAX_ALERTS = 5000
# More pauses than this, in this time, make a storm: the scope in the URL is paused instead.
STORM, STORM_TIME = 8, timedelta(minutes=10)
_NAMED = 5
_SCOPES_LOOKED_UP = 50


@dataclass(frozen=True)
class Alert:
    identity: str
    firing: bool
    title: str
    scope: str = ""
    worker_id: str = ""

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Alert":
        """Whatever does not say that it is resolved is firing, since a halt must go out."""
        labels, notes = (
            each if isinstance(each := given.get(name), dict) else {} for name in ("labels", "annotations")
        )
        about = _text(notes.get("summary") or notes.get("description"))
        title = ": ".join(filter(None, [_text(labels.get("alertname")) or "An alert with no name", about]))
        fingerprint = _text(given.get("fingerprint")) or ascii(sorted(labels.items()))
        return cls(
            f"{fingerprint} {_instant(_text(given.get('startsAt')))}",
            _text(given.get("status")).lower() != "resolved",
            _quoted(title),
            _text(labels.get(SCOPE_LABEL)),
            _text(labels.get(WORKER_LABEL)),
        )


def read_alerts(body: Mapping[str, Any]) -> list[Alert]:
    listed = body.get("alerts")
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        raise Invalid(
            "Send the webhook of Alertmanager or Grafana, whose 'alerts' is a list of objects.", field="alerts"
        )
    alerts = [Alert.read({"status": body.get("status")} | each) for each in listed[:MAX_ALERTS]]
    if (body.get("truncatedAlerts") or listed[MAX_ALERTS:]) and _text(body.get("status")).lower() != "resolved":
        # Those that were left out may name anything. They are known only by those that came with them.
        identity = f"left out of {_text(body.get('groupKey'))} {min((each.identity for each in alerts), default='')}"
        alerts.append(Alert(identity, True, "More alerts than one message holds, so whom they name is unknown"))
    return alerts


def _text(value: object) -> str:
    return " ".join(clean(str(value)[:1000]).split()) if isinstance(value, str | int | float) else ""


def _instant(typed: str) -> str:
    """Two senders of one alert may write its start in different zones."""
    with suppress(ValueError, OverflowError):
        if (moment := datetime.fromisoformat(typed)).tzinfo:
            return moment.astimezone(UTC).isoformat(timespec="milliseconds")
    return typed


@dataclass
class Heard:
    """How many of a message's alerts were new, and what came of them."""

    firing: int = 0
    resolved: int = 0
    repeated: int = 0
    records: list[Record] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class _Aim(NamedTuple):
    """What one alert pauses, and why that is not what it named."""

    alert: Alert
    scope: Scope
    worker_id: str = ""
    why: str = ""


def _call_off_resumes(actor: Actor, aims: Sequence[_Aim]) -> None:
    """An alert for what is halted already may publish nothing, so a resume from before it must not end that halt."""
    aimed = {(aim.scope.pk, aim.worker_id) for aim in aims}
    for resume in open_resumes().filter(lifts__scope__in={scope for scope, _ in aimed}):
        halt = resume.lifts
        held = workers_halted_whole(halt)
        if any(
            scope == halt.scope_id and (worker_id in held if halt.only else not worker_id or resume.record is None)
            for scope, worker_id in aimed
        ):
            call_off(actor=actor, resume_id=resume.pk)


def take_alerts(*, actor: Actor, scope: str, alerts: Sequence[Alert]) -> Heard:
    with write():
        authority = Authority(actor)
        default = authority.find(scope, Act.PAUSE)
        firing, resolved = _news(default, alerts)
        heard = Heard(len(firing), len(resolved), len(alerts) - len(firing) - len(resolved))
        wanted = _aims(authority, default, firing)
        aims = _unless_a_storm(default, wanted)
        _call_off_resumes(actor, [*wanted, *aims])
        for (target, _), group in _by_record(aims).items():
            named = [aim.worker_id for aim in group if aim.worker_id]
            if record := pause(
                actor=actor,
                scope=target,
                reason=_reason(group),
                workers=named,
                decision_ref=DECISION_REF,
                unless=_ENOUGH,
            ):
                heard.records.append(record)
        heard.warnings = _distinct([aim.why for aim in aims])[:_NAMED]
        if firing:
            epochs = [record.stop_epoch for record in heard.records]
            facts = {"epochs": epochs, "warnings": heard.warnings, **_named(firing)}
            actor.audit(Action.ALERTS_FIRED, default.name, **facts)
        if resolved:
            actor.audit(Action.ALERTS_RESOLVED, default.name, **_named(resolved))
        return heard


def _news(scope: Scope, alerts: Sequence[Alert]) -> tuple[list[Alert], list[Alert]]:
    """Note the alerts, and return those that were not known to be firing, and to be resolved."""
    keys = [digest([scope.name, each.identity]) for each in alerts]
    stored = Firing.objects.in_bulk(keys, field_name="key")
    now, first, firing, resolved = clock.now(), dict[str, Firing](), [], []
    for key, alert in zip(keys, alerts, strict=True):
        row = stored.get(key) or first.setdefault(key, Firing(key=key, heard_at=now))
        if alert.firing and not row.fired:
            row.fired = True
            firing.append(alert)
        elif not alert.firing and not row.resolved:
            row.resolved = True
            resolved.append(alert)
    bulk.update(Firing, list(stored.values()), ["fired", "resolved"], heard_at=now)
    bulk.insert(Firing, list(first.values()))
    return firing, resolved


def _aims(authority: Authority, default: Scope, alerts: Sequence[Alert]) -> list[_Aim]:
    if len({each.scope for each in alerts}) > _SCOPES_LOOKED_UP:
        return _storm(default, alerts)

    @cache
    def scope_named(typed: str) -> Scope | None:
        try:
            return authority.find(typed, Act.PAUSE) if typed else default
        except Refusal:
            return None

    @cache
    def workers_in(scope: Scope) -> set[str]:
        rows = Worker.objects.filter(at_or_below(scope.name, "scope__name"), left_epoch=None, is_gateway=False)
        named = rows.filter(worker_id__in={each.worker_id for each in alerts if each.worker_id})
        return set(named.values_list("worker_id", flat=True))

    def aims_of(alert: Alert) -> list[_Aim]:
        # The scope in the URL need not hold the one in which an unknown worker was named.
        if (scope := scope_named(alert.scope)) is None:
            why, paused = f"There is no scope '{_quoted(alert.scope)}' that this token may pause", [default]
        elif alert.worker_id and alert.worker_id not in workers_in(scope):
            why = f"There is no worker '{_quoted(alert.worker_id)}' in '{scope.name}'"
            paused = [default] if covers(default.name, scope.name) else [default, scope]
        else:
            return [_Aim(alert, scope, alert.worker_id)]
        return [_Aim(alert, each, why=f"{why}, so all of '{each.name}' is paused.") for each in paused]

    return [aim for alert in alerts for aim in aims_of(alert)]


def _quoted(typed: str) -> str:
    return mask_secrets(typed)[:MAX_NAME]


def _by_record(aims: Sequence[_Aim]) -> dict[tuple[Scope, int], list[_Aim]]:
    """By scope: one group for the whole of it, and then one for each record's worth of workers."""
    groups, numbers = defaultdict(list), defaultdict[Scope, dict[str, int]](dict)
    for aim in aims:
        known = numbers[aim.scope]
        part = 1 + known.setdefault(aim.worker_id, len(known)) // WORKERS_IN_A_RECORD if aim.worker_id else 0
        groups[aim.scope, part].append(aim)
    return groups


def _unless_a_storm(default: Scope, aims: list[_Aim]) -> list[_Aim]:
    """A storm outside the scope in the URL falls back on the scope that it names, since that one is not reached."""
    by_worker, whole = cache(partial(halts_by_worker, among=_ENOUGH)), cache(partial(whole_halt, among=_ENOUGH))
    by_top = defaultdict(list)
    for aim in aims:
        if aim.why or not (aim.worker_id in by_worker(aim.scope) if aim.worker_id else whole(aim.scope)):
            by_top[default if covers(default.name, aim.scope.name) else aim.scope].append(aim)
    lately, kept = halts_in_force().filter(decision_ref=DECISION_REF, effective_at__gt=clock.now() - STORM_TIME), []
    for top, inside in by_top.items():
        count = len(_by_record(inside)) + lately.filter(at_or_below(top.name, "scope__name")).count()
        kept += inside if count <= STORM else _storm(top, [aim.alert for aim in inside])
    return kept


def _storm(scope: Scope, alerts: Sequence[Alert]) -> list[_Aim]:
    why = f"Too many alerts have named different parts to pause each alone, so all of '{scope.name}' is paused."
    return [_Aim(alert, scope, why=why) for alert in alerts]


def _reason(aims: Sequence[_Aim]) -> str:
    titles, whys = _distinct([aim.alert.title for aim in aims]), _distinct([aim.why for aim in aims])
    lead = "An alert is firing" if len(aims) == 1 else f"{len(aims):,} alerts are firing"
    more = f"; and {len(titles) - _NAMED:,} more" if titles[_NAMED:] else ""
    return " ".join([f"{lead}: {'; '.join(titles[:_NAMED]).rstrip('.')}{more}.", *whys[:2]])


def _named(alerts: Sequence[Alert]) -> dict[str, Any]:
    return {"count": len(alerts), "alerts": _distinct([each.title for each in alerts])[:_NAMED]}


def _distinct(texts: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, texts)))
