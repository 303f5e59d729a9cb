"""Asking the sign-on provider, every few minutes, whether people are still in the groups that gave them roles.

It is a job, so no request waits for the provider. It only takes roles away: a login is what gives them.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from django.conf import settings
from django.db.models import QuerySet

from fleetcontrol.audit import clock
from fleetcontrol.encryption.fields import CANNOT_READ, is_readable, left_to_others
from fleetcontrol.jobs.runner import Failed, JobKind, Outcome, start_here
from fleetcontrol.logins.models import Membership
from fleetcontrol.logins.sso import are_withheld, follow_groups, groups_in, sso_id_of
from fleetcontrol.scopes.authority import live_grants
from fleetcontrol.scopes.models import Grant
from fleetcontrol.validation.refusals import Refusal

logger = logging.getLogger(__name__)


@dataclass
class Answer:
    """`groups` is None if the provider did not say. Its new token must be kept even so: the old one may be spent."""

    refresh_token: str
    groups: list[str] | None = None


class Memberships(JobKind[Membership]):
    name, model = "memberships", Membership
    timeout_seconds = 45.0

    def rows(self) -> QuerySet[Membership]:
        return Membership.objects.exclude(left_to_others("refresh_token")).select_related("user")

    def attempt(self, row: Membership) -> Answer:
        from fleetcontrol.logins.provider import claims_now, refresh

        oidc = settings.OIDC
        assert oidc
        if not row.refresh_token:
            raise Failed(f"Their token {CANNOT_READ}." if not is_readable(row.refresh_token) else "It gave no token.")
        try:
            tokens = refresh(oidc, row.refresh_token)
        except Refusal:
            raise Failed("It did not answer, or refused this client.") from None
        if tokens is None:
            return Answer("", groups=[])
        answer = Answer(str(tokens.get("refresh_token") or row.refresh_token))
        with suppress(Refusal):
            claims = claims_now(oidc, tokens)
            is_told = oidc.groups_claim in claims or row.lists_groups or tokens.get("id_token")
            if is_told and sso_id_of(oidc, claims) == row.user.sso_id and not are_withheld(oidc, claims):
                answer.groups = groups_in(claims.get(oidc.groups_claim))
        return answer

    def settle(self, row: Membership, outcome: Outcome) -> None:
        now, answer = clock.now(), outcome.result or Answer(row.refresh_token)
        row.refresh_token, groups = answer.refresh_token, answer.groups
        if groups is not None:
            row.unconfirmed_since, row.lists_groups = None, row.lists_groups or bool(groups)
        elif _from_groups(row).exists():
            groups = _unconfirmed(row, outcome.error or "It did not list them.")
        held = {(grant.role, grant.scope.name) for grant in _from_groups(row)}
        rules = settings.OIDC.rules if settings.OIDC else ()
        follow_groups(row.user, [r for r in rules if r.group in (groups or ()) and (r.role, r.scope) in held])
        if _from_groups(row).exists():
            row.due_at = now + timedelta(seconds=settings.SSO_RECHECK_SECONDS)
        else:
            row.refresh_token, row.due_at, row.unconfirmed_since = "", None, None


def _unconfirmed(row: Membership, why: str) -> list[str]:
    """The groups that they are taken to be in. An outage must not cost an owner the power to stop."""
    grace = timedelta(seconds=settings.SSO_GRACE_SECONDS)
    if row.unconfirmed_since is None:
        row.unconfirmed_since = clock.now()
        said = "The provider has not confirmed the groups of %s, whose roles end in %s seconds unless it does. %s"
        logger.warning(said, row.user.username, settings.SSO_GRACE_SECONDS, why)
    return [grant.group or "" for grant in _from_groups(row)] if clock.now() < row.unconfirmed_since + grace else []


def _from_groups(row: Membership) -> QuerySet[Grant]:
    return live_grants().filter(user=row.user).exclude(group=None)


MEMBERSHIPS = Memberships()


def recheck_groups() -> None:
    """In `serve`, since Celery's workers need not know of the provider."""
    if settings.OIDC:
        start_here(MEMBERSHIPS)
