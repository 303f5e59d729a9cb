"""Retiring a scope, which must not hide a worker, a halt or a fence."""

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.destinations.allowing import end_destination, live_destinations
from fleetcontrol.drills.schedules import live_schedules, unschedule_drill
from fleetcontrol.drills.spares import live_spares, remove_spare
from fleetcontrol.epochs.models import Schedule
from fleetcontrol.epochs.schedules import cancel_schedule
from fleetcontrol.epochs.standing import standings_under
from fleetcontrol.fencing.coverage import live_credentials, live_fences
from fleetcontrol.fencing.credentials import detach_credential, live_assignments, unassign_backend
from fleetcontrol.notifications.channels import remove_channel
from fleetcontrol.notifications.recipients import live_channels
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority, live_grants, live_scopes
from fleetcontrol.scopes.grants import revoke_grant
from fleetcontrol.scopes.models import Scope
from fleetcontrol.scopes.names import ROOT, at_or_below
from fleetcontrol.scopes.tokens import live_tokens, revoke_token
from fleetcontrol.tripwires.wires import live_tripwires, remove_tripwire
from fleetcontrol.validation.refusals import Conflict
from fleetcontrol.workers.roster import Roster


def retire_scope(*, actor: Actor, scope: str) -> None:
    """Retire a scope with no worker left in it, and end all that belongs to it. Its history stays."""
    with write():
        found = Authority(actor).find(scope, Act.ADMINISTER)
        if found.name == ROOT:
            raise Conflict("The root cannot be retired.")
        if below := live_scopes().filter(at_or_below(found.name)).exclude(pk=found.pk).first():
            raise Conflict(f"Retire the scopes below it first, such as '{below.name}'.")
        if link := found.upstreams.filter(ended_at=None).first():
            raise Conflict(f"'{found.name}' follows the upstream at {link.host}. End that link first.")
        roster = Roster(standings_under(found.name), clock.now())
        if (standing := roster.standings[found.pk]).halt or any(each.scope == found for each in standing.narrow):
            raise Conflict(f"'{found.name}' is halted. Retire it after an owner has resumed it.")
        if count := roster.workers().count():
            raise Conflict(f"'{found.name}' still has workers on its roster: {count}. Stop or retire them first.")
        if live_fences().filter(scope=found).exists():
            raise Conflict(f"A fence still stands in '{found.name}'. An owner must lift that first.")
        # Some of them take an owner or an admin of the root to end singly, but they all go with the scope.
        _end_belongings(Actor(actor.name, trusted=True), found)
        for token in live_tokens().filter(scope=found):
            revoke_token(actor=actor, token_id=token.pk)
        # The actor's own authority may be among them, so that goes last.
        for grant in sorted(live_grants().filter(scope=found), key=lambda g: (g.user == actor.user, g.role == "admin")):
            revoke_grant(actor=actor, grant_id=grant.pk, confirm=True)
        found.retired_at = clock.now()
        found.save(update_fields=["retired_at"])
        actor.audit(Action.SCOPE_RETIRED, found.name, f"scope:{found.name}")


def _end_belongings(actor: Actor, scope: Scope) -> None:
    for order in Schedule.objects.filter(scope=scope, status=Schedule.Status.PENDING):
        cancel_schedule(actor=actor, schedule_id=order.pk)
    for wire in live_tripwires().filter(scope=scope):
        remove_tripwire(actor=actor, tripwire_id=wire.pk)
    for destination in live_destinations().filter(scope=scope):
        end_destination(actor, destination)
    for channel in live_channels().filter(scope=scope):
        remove_channel(actor=actor, channel_id=channel.pk)
    for credential in live_credentials().filter(scope=scope):
        detach_credential(actor=actor, credential_id=credential.pk)
    for assignment in live_assignments().filter(scope=scope):
        unassign_backend(actor=actor, assignment_id=assignment.pk)
    for schedule in live_schedules().filter(scope=scope):
        unschedule_drill(actor=actor, schedule_id=schedule.pk)
    for spare in live_spares().filter(scope=scope):
        remove_spare(actor=actor, spare_id=spare.pk)
