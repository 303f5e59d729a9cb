"""What each server process does for drills. It is no step of the sweep, since a drill must outlive a dead sweep."""

import threading
from contextlib import suppress
from datetime import timedelta

from django.conf import settings
from django.db import connections

from fleetcontrol.audit import clock
from fleetcontrol.audit.prepared import prepared
from fleetcontrol.drills.models import Drill, Kind
from fleetcontrol.drills.rehearsal import RESTORED, Rehearsal, take_down
from fleetcontrol.drills.results import Check, Ended, Result, acting_for, end, note, under_way
from fleetcontrol.drills.roll_call import follow_roll_call
from fleetcontrol.drills.schedules import start_scheduled_drills

_SIGN_OF_LIFE = timedelta(seconds=1.5)
ABANDONED = timedelta(seconds=8)
_LONGEST = timedelta(seconds=80)
_conductors: dict[int, threading.Thread] = {}


_under_way = prepared(under_way)


def attend_drills() -> bool:
    """Returns whether any is under way. Call it twice a second while one is. A fault in one holds up no other."""
    faults = []
    for pk in [pk for pk, thread in _conductors.items() if not thread.is_alive()]:
        del _conductors[pk]
    for drill in (drills := _under_way()):
        try:
            with suppress(Ended):
                follow_roll_call(drill) if drill.kind == Kind.ROLL_CALL else _attend_rehearsal(drill)
        except Exception as fault:
            faults.append(fault)
    start_scheduled_drills()
    if faults:
        raise ExceptionGroup("Some drills could not be attended to.", faults)
    return bool(drills)


def _attend_rehearsal(drill: Drill) -> None:
    now = clock.now()
    silence = now - (drill.conducted_at or drill.started_at)
    if now - drill.started_at > _LONGEST or (
        drill.conducted_at and drill.pk not in _conductors and silence > ABANDONED
    ):
        _abandon(drill)
    elif drill.conducted_at is None and _claim(drill):
        _conductors[drill.pk] = threading.Thread(target=_conduct, args=(drill,), name="rehearsal", daemon=True)
        _conductors[drill.pk].start()
    elif drill.pk in _conductors and silence > _SIGN_OF_LIFE:
        _claim(drill)


def _claim(drill: Drill) -> bool:
    """False if another process has got there first."""
    with acting_for(drill):
        unchanged = Drill.objects.filter(pk=drill.pk, conducted_at=drill.conducted_at)
        return bool(unchanged.update(conducted_at=clock.now()))


def _conduct(drill: Drill) -> None:
    try:
        with suppress(Ended):
            Rehearsal(drill, settings.SERVED_AT).conduct()
    finally:
        connections.close_all()


def _abandon(drill: Drill) -> None:
    with acting_for(drill):
        drill.refresh_from_db()
        take_down(drill)
        waiting = (Check(each["name"], each["title"]) for each in drill.checks if each["result"] == Result.WAITING)
        why = "The server process that ran the rehearsal stopped. Its test workers and scope have been retired."
        note(drill, next(waiting, RESTORED).failed(why, "Run it again. If nobody restarted the server, see its log."))
        end(drill)
