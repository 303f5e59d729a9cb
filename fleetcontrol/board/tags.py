"""Tags and filters that every template has without loading them."""

from datetime import UTC, datetime
from typing import Any

from django import template
from django.template import RequestContext
from django.template.defaultfilters import pluralize
from django.urls import reverse
from django.utils.html import format_html

from fleetcontrol.audit import clock
from fleetcontrol.board.pages import authority_of, entries_for
from fleetcontrol.board.refreshes import visitor
from fleetcontrol.drills.models import Drill, Kind
from fleetcontrol.drills.starting import visible_drills
from fleetcontrol.epochs.counter import workers_ahead
from fleetcontrol.epochs.models import Record
from fleetcontrol.federation.upstreams import unreachable
from fleetcontrol.fencing.coverage import failing_for
from fleetcontrol.reports.sentences import is_altered, is_roll_call, names_of, sentences, subjects_in
from fleetcontrol.scopes.authority import Act
from fleetcontrol.scopes.names import ROOT, is_rehearsal
from fleetcontrol.sweep.unreadable import PUT_IT_BACK, has_lost_logins, losses_seen_by, mismatch
from fleetcontrol.workers.agents import Used
from fleetcontrol.workers.verdict_names import Verdict

register = template.Library()
register.filter(visitor)
register.filter(is_rehearsal)
register.filter(sentences)
register.filter(is_altered)
register.filter(is_roll_call)
_STATES = {"run": "Running", "pause": "Paused", "stop": "Stopped"}
_DECISIONS = _STATES | {"run": "Resumed"}


@register.simple_tag
def icon(name: str) -> str:
    """One of `board/parts/icons.html`. It decorates words, and never stands in for them."""
    return format_html('<svg class="icon" aria-hidden="true"><use href="#icon-{}"/></svg>', name)


@register.simple_tag
def badge(kind: str, words: str) -> str:
    """`kind` is a state or a verdict, and gives the colour and the shape."""
    return format_html('<span class="badge is-{}">{}{}</span>', kind, icon(kind), words)


@register.filter
def state_badge(state: str) -> str:
    return badge(state, _STATES[state])


@register.filter
def decision_badge(state: str) -> str:
    """What a record decided, which may be long over."""
    return badge(state, _DECISIONS[state])


@register.filter
def record_badge(record: Record) -> str:
    """`decision_badge`, but a drill's record never passes for a real decision, nor a narrow one for a whole one."""
    if record.is_narrow and record.halts:
        return badge("partly", f"Partly {_STATES[record.state].lower()}")
    if not record.drill:
        return badge("run", "Part resumed") if record.only else decision_badge(record.state)
    words = decision_badge(record.state) if is_rehearsal(record.scope.name) else badge(record.state, "Roll call")
    return format_html('{} <span class="tag is-caution">drill</span>', words)


@register.filter
def verdict_badge(verdict: str) -> str:
    return badge(verdict, Verdict(verdict).label)


@register.filter
def counted(counts: dict[str, int]) -> str:
    """An installation's workers by verdict, worst first."""
    names = dict.fromkeys([*Verdict.values, *counts])  # A newer release may know more.
    return ", ".join(f"{counts[name]:,} {name}" for name in names if counts.get(name)) or "none are known"


@register.filter
def named(details: Any) -> list[str]:
    return list(names_of(subjects_in(details)).values())


@register.filter
def cost(used: Used) -> str:
    """What could not be priced never reads as free."""
    priced = "under $0.01" if 0 < used.usd < 0.01 else f"${used.usd:,.2f}"
    unpriced = f"{used.unpriced:,} unpriced call{pluralize(used.unpriced)}"
    if not used.unpriced:
        return priced
    return f"{priced}, and {unpriced}" if used.usd else unpriced


@register.filter
def duration(seconds: float) -> str:
    """Exact up to an hour, since it tells deadlines."""
    minutes, seconds = divmod(max(int(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24} days"
    if hours:
        return f"{hours} h {minutes} min" if minutes else f"{hours} h"
    return " ".join([f"{minutes} min"] * bool(minutes) + [f"{seconds} s"] * bool(seconds or not minutes))


def _age(seconds: float) -> str:
    """static/board/time.js says the same in the browser."""
    return f"{duration(seconds if seconds < 60 else seconds - seconds % 60)} ago"


@register.filter
def local(moment: datetime | None) -> str:
    """A date and time, in the reader's zone where scripts run, and in UTC on hover."""
    return _time(moment, "local", _utc(moment)) if moment else "An unknown time"


@register.filter
def ago(moment: datetime) -> str:
    return _time(moment, "ago", _age((clock.now() - moment).total_seconds()))


@register.filter
def countdown(moment: datetime) -> str:
    """Reads "in 2:10", and then "40 s ago", by the server's clock."""
    left = int((moment - clock.now()).total_seconds())
    ahead = f"in {left // 60}:{left % 60:02}" if left < 3600 else f"in {duration(left)}"
    return _time(moment, "countdown", ahead if left > 0 else _age(-left))


@register.simple_tag(takes_context=True)
def may(context: RequestContext, act: str, scope: str) -> bool:
    """`{% may "decide" scope.name as may_decide %}`, for any member of `Act`."""
    authority = authority_of(context.request)
    return (
        authority is not None and authority.may(Act[act.upper()], scope) and (act == "read" or not is_rehearsal(scope))
    )


@register.simple_tag(takes_context=True)
def scope_link(context: RequestContext, name: str, last_part: bool = False) -> str:
    """The name, as a link if the visitor can open that scope."""
    words = "* (everything)" if name == ROOT else name.rpartition("/")[2] if last_part else name
    if may(context, "read", name):
        return format_html('<a class="name" href="{}">{}</a>', reverse("board:scope", args=[name]), words)
    return format_html('<span class="name">{}</span>', words)


@register.simple_tag(takes_context=True)
def navigation(context: RequestContext) -> dict[str, Any]:
    authority = authority_of(context.request)
    return entries_for(context.request, authority) if authority else {}


@register.simple_tag(takes_context=True)
def ahead_of_the_counter(context: RequestContext) -> list[Any]:
    authority = authority_of(context.request)
    return list(workers_ahead(authority)[:4]) if authority else []


@register.simple_tag(takes_context=True)
def failing_fences(context: RequestContext) -> int:
    authority = authority_of(context.request)
    return failing_for(authority).count() if authority else 0


@register.simple_tag(takes_context=True)
def unreachable_upstreams(context: RequestContext) -> list[Any]:
    authority = authority_of(context.request)
    return list(unreachable(authority)[:4]) if authority else []


@register.simple_tag(takes_context=True)
def key_trouble(context: RequestContext) -> dict[str, Any]:
    authority = authority_of(context.request)
    if not (authority and authority.tops()):
        return {}
    if has_lost_logins():
        visitor(context.request)  # Each is told of their own.
    return {"losses": losses_seen_by(authority), "mismatch": mismatch(), "put_it_back": PUT_IT_BACK}


@register.simple_tag(takes_context=True)
def rehearsals_under_way(context: RequestContext) -> list[Drill]:
    authority = authority_of(context.request)
    return list(visible_drills(authority).filter(kind=Kind.REHEARSAL, ended_at=None)) if authority else []


def _utc(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def _time(moment: datetime, style: str, words: str) -> str:
    stamp = moment.isoformat(timespec="milliseconds")
    return format_html('<time datetime="{}" title="{}" data-time="{}">{}</time>', stamp, _utc(moment), style, words)
