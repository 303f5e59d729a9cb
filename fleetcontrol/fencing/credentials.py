"""Attaching credentials to workers, and back ends to scopes. Only admins do: a worker could get another's revoked."""

from typing import NamedTuple

from django.db.models import Exists, OuterRef, Q, QuerySet

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.models import State
from fleetcontrol.epochs.standing import standings_of
from fleetcontrol.fencing.backends import Backend, BackendError, backend_names, get_backend
from fleetcontrol.fencing.coverage import live_credentials, live_fences
from fleetcontrol.fencing.models import Assignment, Credential, Reach, Target
from fleetcontrol.fencing.sync import sync_fences
from fleetcontrol.notifications.messages import workers
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import Fencing, TokenKind
from fleetcontrol.scopes.names import ROOT, chain
from fleetcontrol.scopes.tokens import live_tokens
from fleetcontrol.validation.refusals import Conflict, Forbidden, Invalid, NotFound
from fleetcontrol.validation.text import MAX_REF, checked, clean
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster, find_worker, is_on_roster

_NAMED = 10


def live_assignments() -> QuerySet[Assignment]:
    return Assignment.objects.filter(removed_at=None).select_related("scope")


def find_assignment(authority: Authority, pk: int) -> Assignment:
    authority.require(Act.ADMINISTER, ROOT)
    if (assignment := live_assignments().filter(pk=pk).first()) is None:
        raise NotFound(f"No assignment {pk}.")
    return assignment


def usable_backends(authority: Authority, scope: str) -> list[str]:
    if authority.may(Act.ADMINISTER, ROOT):
        return backend_names()
    assigned = set(live_assignments().filter(scope__name__in=chain(scope)).values_list("backend", flat=True))
    return [name for name in backend_names() if name in assigned and authority.may(Act.ADMINISTER, scope)]


def assign_backend(*, actor: Actor, backend: str, scope: str) -> Assignment:
    with write():
        authority = Authority(actor)
        authority.require(Act.ADMINISTER, ROOT)
        found = authority.find(scope, Act.ADMINISTER)
        if (name := backend.strip().lower()) not in backend_names():
            raise Invalid(
                f"No back end has that name. Set up: {', '.join(backend_names()) or 'none'}.", field="backend"
            )
        assignment, new = live_assignments().get_or_create(
            backend=name, scope=found, defaults={"created_by": actor.name}
        )
        if new:
            actor.audit(Action.BACKEND_ASSIGNED, found.name, f"backend:{name}")
        return assignment


def unassign_backend(*, actor: Actor, assignment_id: int) -> None:
    """Credentials that were attached under it stay."""
    with write():
        assignment = find_assignment(Authority(actor), assignment_id)
        assignment.removed_at = clock.now()
        assignment.save(update_fields=["removed_at"])
        actor.audit(Action.BACKEND_UNASSIGNED, assignment.scope.name, f"backend:{assignment.backend}")


def visible_credentials(authority: Authority) -> QuerySet[Credential]:
    return live_credentials().filter(authority.within(Act.READ, "scope__name")).select_related("target", "scope")


def find_credential(authority: Authority, pk: int) -> Credential:
    """A credential that the caller may detach."""
    credential = live_credentials().filter(pk=pk).first()
    authority.require_on_row(Act.ADMINISTER, credential.scope.name if credential else None, f"credential {pk}")
    assert credential
    return credential


class Reference(NamedTuple):
    """A credential that its back end has been asked about."""

    backend: str
    ref: str
    kills: bool


def check_reference(authority: Authority, scope: str, backend: str, ref: str) -> Reference:
    """Ask the back end, to find a mistyped reference now. That takes time, so do it outside a `write()`."""
    _check_usable(authority, scope, name := clean(backend).lower())
    system, ref = _checked_with_backend(name, checked(ref, field="ref", limit=MAX_REF))
    return Reference(name, ref, system.kills_processes)


def attach_credential(
    *, actor: Actor, backend: str, ref: str, worker: int | None = None, token: int | None = None, confirm: bool = False
) -> Credential:
    """Cutting other workers off needs `confirm`."""
    authority = Authority(actor)
    reference = check_reference(authority, _draft(authority, worker, token).scope.name, backend, ref)
    return attach_reference(reference, actor=actor, worker=worker, token=token, confirm=confirm)


def attach_reference(
    reference: Reference, *, actor: Actor, worker: int | None = None, token: int | None = None, confirm: bool = False
) -> Credential:
    name, ref, kills = reference
    with write():
        credential = _draft(authority := Authority(actor), worker, token)
        _check_usable(authority, credential.scope.name, name)
        target, _ = Target.objects.get_or_create(backend=name, ref=ref, defaults={"lane": name, "due_at": None})
        others = live_credentials().filter(target=target)
        if same := others.filter(worker=credential.worker, token=credential.token).first():
            return same
        if target.wanted and target.reach == Reach.OWN:
            raise Conflict(f"{target} is fenced as one worker's own. An owner must lift that first.", field="ref")
        already = _bystanders(target)
        credential.target, credential.created_by = target, actor.name
        credential.save()
        _changed(actor, Action.CREDENTIAL_ATTACHED, credential, kills=kills)
        if not confirm and (cut_off := _bystanders(target) - already):
            raise Conflict(_warning(Authority(actor), target, cut_off), field="confirm")
        return credential


def detach_credential(*, actor: Actor, credential_id: int) -> None:
    with write():
        credential = find_credential(Authority(actor), credential_id)
        if credential.target.wanted:
            raise Conflict(f"{credential.target} is being fenced. An owner must lift that first.")
        credential.removed_at = clock.now()
        credential.save(update_fields=["removed_at"])
        _changed(actor, Action.CREDENTIAL_DETACHED, credential, kills=credential.target.reach == Reach.KILLING)


def _bystanders(target: Target) -> set[Worker]:
    """The holders that a fence or a stop of another holder cuts off, as things stand."""
    credentials = live_credentials().filter(target=target)
    holding = Q(pk__in=credentials.values("worker")) | Q(join_token__in=credentials.values("token"))
    holders = Worker.objects.filter(holding, left_epoch=None).select_related("scope")
    scopes = {*holders.values_list("scope__name", flat=True), *credentials.values_list("scope__name", flat=True)}
    stopped = Roster(standings_of(scopes) if scopes else {}, clock.now()).part(lambda each: each.state == State.STOP)
    if not (target.wanted or any(each.policy.fencing == Fencing.AUTO for each in stopped.each())):
        return set()
    fenced = Exists(live_fences().filter(worker=OuterRef("pk")))
    return set(holders.filter(~fenced).exclude(stopped.everyone()))


def _warning(authority: Authority, target: Target, cut_off: set[Worker]) -> str:
    seen = sorted(row.worker_id for row in cut_off if authority.may(Act.READ, row.scope.name))
    more, unseen = len(seen[_NAMED:]), len(cut_off) - len(seen)
    names = seen[:_NAMED] + ([f"{more:,} more"] if more else [])
    names += [f"{unseen:,} in scopes that you cannot see"] if unseen else []
    return (
        f"A fence or a stop would disable {target} now, and so cut off {workers(len(cut_off))} that no fence or stop "
        f"is meant for: {', '.join(names)}. Nothing was attached. Confirm to attach it anyway."
    )


def _draft(authority: Authority, worker: int | None, token: int | None) -> Credential:
    authority.require_somewhere(Act.ADMINISTER)
    if (worker is None) == (token is None):
        raise Invalid("Give the id of a worker or of a join token, and not both.", field="worker")
    if worker is not None:
        row = find_worker(authority, worker, Act.ADMINISTER)
        if row.retired_at or not is_on_roster(row):
            raise Conflict(f"Worker {row.worker_id!r} has left the roster or was retired.", field="worker")
        credential = Credential(worker=row, scope=row.scope)
    else:
        join = live_tokens().filter(pk=token or 0, kind=TokenKind.JOIN).first()
        authority.require_on_row(
            Act.ADMINISTER, join.scope.name if join and join.scope else None, f"join token {token}"
        )
        assert join
        assert join.scope
        credential = Credential(token=join, scope=join.scope)
    return credential


def _check_usable(authority: Authority, scope: str, backend: str) -> None:
    if backend not in (usable := usable_backends(authority, scope)):
        known = f"Those that you can use there: {', '.join(usable) or 'none'}."
        if authority.may(Act.ADMINISTER, ROOT):
            raise Invalid(
                f"No back end has that name. {known} FLEETCONTROL_BACKEND_<NAME> sets one up.", field="backend"
            )
        raise Forbidden(f"No back end of that name is assigned to '{scope}'. {known}", field="backend")


def _checked_with_backend(name: str, ref: str) -> tuple[Backend, str]:
    try:
        backend = get_backend(name)
    except BackendError as error:
        raise Invalid(str(error), field="backend") from None
    try:
        backend.preflight(ref := backend.canonical(ref))
    except BackendError as error:
        raise Invalid(str(error), field="ref") from None
    return backend, checked(ref, field="ref", limit=MAX_REF)


def _changed(actor: Actor, action: Action, credential: Credential, *, kills: bool) -> None:
    target, holders = credential.target, live_credentials().filter(target=credential.target)
    shared = holders.filter(worker=None).exists() or holders.count() > 1
    Target.objects.filter(pk=target.pk).update(reach=Reach.KILLING if kills else Reach.SHARED if shared else Reach.OWN)
    if credential.worker_id:
        row = Worker.objects.filter(pk=credential.worker_id)
        row.update(has_own_credentials=(own := live_credentials().filter(worker=credential.worker_id).exists()))
        if own:
            # One that signed off during this halt would otherwise leave, with its credential, at the resume.
            row.update(left_at=None, left_epoch=None)
    details = {"credential": credential.pk, "backend": target.backend, "ref": target.ref}
    actor.audit(action, credential.scope.name, credential.subject, **details)
    sync_fences(actor)
    target.refresh_from_db()
