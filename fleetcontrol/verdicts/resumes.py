"""Careful resumes: those that wait for a second owner, and those that let workers go in steps."""

from collections.abc import Mapping
from datetime import timedelta

from django.db.models import Q, QuerySet

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.announcing import decision
from fleetcontrol.epochs.counter import last_epoch
from fleetcontrol.epochs.history import bearing_on
from fleetcontrol.epochs.models import LOCAL, InForce, Record, Resume, State, strictness
from fleetcontrol.epochs.publishing import check_nobody_is_ahead, draft, sign, taking_two_owners
from fleetcontrol.epochs.standing import standing_of, standings_of, standings_under
from fleetcontrol.notifications.messages import Message, board_link, inert, post, when
from fleetcontrol.notifications.models import MessageType, Tone
from fleetcontrol.notifications.recipients import Directory
from fleetcontrol.scopes.actors import SYSTEM, Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import User
from fleetcontrol.scopes.names import at_or_below, chain, covers
from fleetcontrol.validation.refusals import Conflict, Forbidden
from fleetcontrol.validation.text import checked_reason
from fleetcontrol.verdicts.endings import enact
from fleetcontrol.workers.roster import Roster

MAX_OVER_SECONDS = 7 * 24 * 3600
REQUEST_LASTS = timedelta(hours=1)
Status = Resume.Status


def _resumes() -> QuerySet[Resume]:
    return Resume.objects.select_related("lifts__scope", "owner", "record")


def open_resumes() -> QuerySet[Resume]:
    return _resumes().filter(due_at__isnull=False).order_by("pk")


def visible_resumes(authority: Authority, scope: str = "", *, open_only: bool = False) -> QuerySet[Resume]:
    return (open_resumes() if open_only else _resumes()).filter(bearing_on(authority, scope, "lifts__scope__name"))


def find_resume(authority: Authority, resume_id: int, act: Act = Act.READ) -> Resume:
    resume = _resumes().filter(pk=resume_id).first()
    authority.require_on_row(act, resume.scope.name if resume else None, f"resume {resume_id}")
    assert resume
    return resume


def takes_two_owners(lifted: Record) -> bool:
    """Whether its scope does, or one that lifting it would free: now, or at any record of its halt."""
    top = lifted.scope.name
    names = taking_two_owners(standing_of(lifted.scope)) | set(lifted.two_owners or ())
    if top in names or not names:
        return bool(names)

    def stays_held(name: str, records: tuple[Record, ...]) -> bool:
        """By a record that takes two owners itself, whatever becomes of the setting."""
        below = (r for r in records if r.source == LOCAL and r.scope.name != top and covers(top, r.scope.name))
        taking_two = (r for r in below if any(covers(each, name) for each in r.two_owners or ()))
        return any(strictness(record.state) >= strictness(lifted.state) for record in taking_two)

    return not all(stays_held(each.scope.name, each.records) for each in standings_of(names).values())


def add_resume(
    record: Record, *, actor: Actor, lifts: Record, over_seconds: int, deadlines: Mapping[str, int | None]
) -> Resume:
    """Store a draft that loosens, inside the `write()` that has checked it."""
    assert actor.user
    check_nobody_is_ahead(lifts.scope.name)
    terms = {"state": record.state, "spare_percent": record.spare_percent, "over_seconds": over_seconds}
    terms |= {"reason": record.reason, "decision_ref": record.decision_ref, "deadlines": dict(deadlines)}
    resume = Resume(lifts=lifts, owner=actor.user, masked=record.masked, **terms)
    resume.idempotency_key, resume.request_digest = record.idempotency_key, record.request_digest
    resume.requested_at, resume.checked_epoch = clock.now(), last_epoch()
    resume.status, resume.due_at = Status.REQUESTED, resume.requested_at + REQUEST_LASTS
    resume.save()
    _audit(actor, Action.RESUME_REQUESTED, resume, lifts=lifts.stop_epoch, **terms)
    if takes_two_owners(lifts):
        lines = [f"Reason: {inert(resume.reason, 300)}", f"In force: {decision(lifts)}"]
        lines.append(f"Nothing changes unless another owner approves by {when(resume.due_at)}.")
        _tell(resume, MessageType.RESUME_REQUESTED, f"{inert(actor.name)} asks to {inert(gist(resume), 400)}", lines)
    else:
        _start(actor, resume)
    return resume


def approve(*, actor: Actor, resume_id: int, reason: str = "") -> Resume:
    """Carry out another owner's request. Approving it again changes nothing."""
    with write():
        resume = find_resume(Authority(actor), resume_id, Act.DECIDE)
        if actor.user is None or actor.user == resume.owner:
            raise Forbidden("This resume takes two owners, so another owner must approve it.")
        if resume.approved_by != actor.name or resume.status == Status.CALLED_OFF:
            _approve(actor, resume, Action.RESUME_APPROVED, reason=reason and checked_reason(reason))
        return resume


def override(*, actor: Actor, resume_id: int, reason: str) -> Resume:
    """Stand in for the second owner, from the server's own host. Everyone is told."""
    with write():
        if not actor.trusted:
            raise Forbidden("Only a command on the server's own host can override the rule of two owners.")
        resume, reason = find_resume(Authority(actor), resume_id), checked_reason(reason)
        _approve(actor, resume, Action.RESUME_OVERRIDDEN, reason=reason)
        title = f"The rule of two owners was overridden in {resume.scope.name}"
        done = f"A command on the server's host let {inert(resume.owner.username)} {inert(gist(resume), 400)} alone."
        _tell(resume, MessageType.RESUME_OVERRIDDEN, title, [done, f"Reason: {inert(reason, 300)}"], everyone=True)
        return resume


def call_off(*, actor: Actor, resume_id: int) -> None:
    """Whoever may pause may do this. Workers that it has let go run on."""
    with write():
        resume = find_resume(Authority(actor), resume_id, Act.PAUSE)
        if resume.status == Status.DONE:
            raise Conflict(f"Resume {resume.pk} is done. Pause the scope again instead.")
        if resume.status != Status.CALLED_OFF:
            _call_off(actor, resume, f"{actor.name} called it off.")


def carry_on_resumes() -> None:
    """The sweep's step: call off those that no longer hold, and take each step that is due."""
    for seen in open_resumes():
        assert seen.due_at
        if seen.due_at <= clock.now() or seen.checked_epoch < last_epoch() or _lost_authority(seen):
            with write(bulk=True):
                if resume := open_resumes().filter(pk=seen.pk).first():
                    _carry_on(resume)


def gist(resume: Resume) -> str:
    """What it does, such as "resume fleet:research over 600 s"."""
    lifts = resume.lifts
    what = f"{lifts.scope.name} (only {lifts.named})" if lifts.only else lifts.scope.name
    if resume.state == State.RUN:
        return f"resume {what}" + (f" over {resume.over_seconds:,} s" if resume.over_seconds else "")
    if resume.spare_percent:
        return f"let {resume.spare_percent}% of workers run in {what}"
    return f"ease the stop of {what} to a pause"


def _approve(actor: Actor, resume: Resume, action: Action, **details: str) -> None:
    if resume.status != Status.REQUESTED:
        raise Conflict(f"Resume {resume.pk} is {Status(resume.status).label}. {resume.note}".strip())
    if why := why_void(resume):
        raise Conflict(f"This request is void. {why} Ask again.")
    resume.approved_by = actor.name
    _audit(actor, action, resume, **details)
    _start(actor, resume)


def _start(actor: Actor, resume: Resume) -> None:
    resume.status, resume.steps_left, resume.due_at = Status.UNDER_WAY, resume.steps, clock.now()
    _step(actor, resume)


def _carry_on(resume: Resume) -> None:
    assert resume.due_at
    if why := why_void(resume):
        return _call_off(SYSTEM, resume, why)
    if resume.due_at > clock.now():
        resume.checked_epoch = last_epoch()
        return resume.save(update_fields=["checked_epoch"])
    try:
        check_nobody_is_ahead(resume.scope.name)
    except Conflict as refusal:
        return _call_off(SYSTEM, resume, refusal.message)
    return _step(SYSTEM, resume)


def _step(actor: Actor, resume: Resume) -> None:
    """Publish its next record. After downtime it goes on from where it was, and skips no step."""
    assert resume.due_at
    current, state, share = resume.record or resume.lifts, resume.state, resume.spare_percent
    if resume.steps_left > 1 and current.spare_percent < 99:
        state, share = (
            State.PAUSE.value,
            current.spare_percent + max((100 - current.spare_percent) // resume.steps_left, 1),
        )
    record = draft(
        state=state, reason=resume.reason, decision_ref=resume.decision_ref, only=current.named, spare_percent=share
    )
    sign(record, Authority(Actor.of_user(resume.owner)), Act.DECIDE, resume.scope.name)
    is_last = state == resume.state
    record.masked, record.approved_by = resume.masked, resume.approved_by
    record.is_a_middle_step = bool(resume.record) and not is_last
    resume.record = enact(record, actor=actor, standing=standing_of(resume.scope), deadlines=resume.deadlines)
    resume.checked_epoch, resume.steps_left = record.stop_epoch, 0 if is_last else resume.steps_left - 1
    resume.due_at = max(resume.due_at + resume.step_length, clock.now() + resume.step_length / 2)
    if is_last:
        resume.status, resume.due_at = Status.DONE, None
        _audit(actor, Action.RESUME_DONE, resume, epoch=record.stop_epoch)
    resume.save()


def why_void(resume: Resume) -> str:
    """Why an open resume must go no further, or nothing if it may."""
    current = resume.record or resume.lifts
    assert resume.due_at
    if not InForce.objects.filter(record=current).exists():
        return f"Epoch {current.superseded_by.stop_epoch} has been published since."
    if newer := _newer_halt(resume):
        return f"Epoch {newer.stop_epoch} has halted some of its workers since."
    if name := _lost_authority(resume):
        return f"{name} is no longer an owner."
    if resume.status == Status.REQUESTED:
        return "Nobody approved it within an hour." if resume.due_at <= clock.now() else ""
    return "Resuming here now takes two owners." if not resume.approved_by and takes_two_owners(current) else ""


def _newer_halt(resume: Resume) -> Record | None:
    top = resume.scope.name
    near = at_or_below(top, "scope__name") | Q(scope__name__in=chain(top))
    newer = Record.objects.filter(near, pk__gt=resume.checked_epoch, drill=False).exclude(state=State.RUN)
    # Another resume's steps are pauses too.
    halts = [r for r in newer.select_related("scope", "supersedes").order_by("pk") if not r.loosens(r.supersedes)]
    whole = next((record for record in halts if not record.is_narrow and covers(record.scope.name, top)), None)
    if whole or not halts:
        return whole
    roster = Roster(standings_under(top), clock.now())
    theirs = [row for row in roster.traits() if resume.lifts.named.names(row)]
    for record in halts:
        scopes = {pk for pk, each in roster.standings.items() if record.scope in each.chain}
        if any(row.scope_id in scopes and record.reaches(row) for row in theirs):
            return record
    return None


def _lost_authority(resume: Resume) -> str:
    """The name of one of its owners who has lost that role."""
    owners = User.objects.filter(Q(pk=resume.owner_id) | Q(username=resume.approved_by))
    return next((u.username for u in owners if not Authority(Actor.of_user(u)).may(Act.DECIDE, resume.scope.name)), "")


def _call_off(actor: Actor, resume: Resume, why: str) -> None:
    resume.status, resume.due_at, resume.note = Status.CALLED_OFF, None, why
    resume.save()
    _audit(actor, Action.RESUME_CALLED_OFF, resume, note=why)
    title = f"Called off: {inert(resume.owner.username)}'s decision to {inert(gist(resume), 400)}"
    _tell(resume, MessageType.RESUME_CALLED_OFF, title, [inert(why, 400)])


def _audit(actor: Actor, action: Action, resume: Resume, **details: object) -> None:
    actor.audit(action, resume.scope.name, resume.subject, **details)


def _tell(resume: Resume, event: MessageType, title: str, lines: list[str], *, everyone: bool = False) -> None:
    directory, name = Directory(), resume.scope.name
    message = Message(event, title, lines, board_link("board:resume", resume.pk), data={"id": resume.pk})
    for recipient in (*directory.of(name, Tone.NEWS), *(directory.below(name, Tone.NEWS) if everyone else ())):
        post(recipient, scope=recipient.view(resume.scope), cause=f"{event}:{resume.pk}", message=message)
