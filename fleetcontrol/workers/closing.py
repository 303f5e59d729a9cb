"""Retiring a scope, which must not hide a worker or a halt."""

from django.utils import timezone

from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.standing import standings_under
from fleetcontrol.refusals import Conflict
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority, live_grants, live_scopes
from fleetcontrol.scopes.grants import revoke_grant
from fleetcontrol.scopes.names import ROOT, at_or_below
from fleetcontrol.scopes.tokens import live_tokens, revoke_token
from fleetcontrol.workers.roster import Roster


def retire_scope(*, actor: Actor, scope: str) -> None:
    """Retire a scope with nothing left in it, and revoke its tokens and grants. Its history stays."""
    with write():
        found = Authority(actor).find(scope, Act.ADMINISTER)
        if found.name == ROOT:
            raise Conflict("The root cannot be retired.")
        if below := live_scopes().filter(at_or_below(found.name)).exclude(pk=found.pk).first():
            raise Conflict(f"Retire the scopes below it first, such as '{below.name}'.")
        if link := found.upstreams.filter(ended_at=None).first():
            raise Conflict(f"'{found.name}' follows the upstream at {link.host}. End that link first.")
        roster = Roster(standings_under(found.name), timezone.now())
        if roster.standings[found.pk].halt:
            raise Conflict(f"'{found.name}' is halted. Retire it after an owner has resumed it.")
        if count := roster.workers().count():
            raise Conflict(f"'{found.name}' still has workers on its roster: {count}. Stop or retire them first.")
        for token in live_tokens().filter(scope=found):
            revoke_token(actor=actor, token_id=token.pk)
        # The actor's own authority may be among them, so that goes last.
        for grant in sorted(live_grants().filter(scope=found), key=lambda g: (g.user == actor.user, g.role == "admin")):
            revoke_grant(actor=actor, grant_id=grant.pk, confirm=True)
        found.retired_at = timezone.now()
        found.save(update_fields=["retired_at"])
        actor.audit("scope.retired", found.name, f"scope:{found.name}")
