"""Which audit entries an actor can see."""

from django.db.models import Q, QuerySet

from fleetcontrol.audit.models import Entry
from fleetcontrol.scopes.authority import Act, Authority


def visible_entries(authority: Authority) -> QuerySet[Entry]:
    """Those of its scopes, and the records published above them."""
    return Entry.objects.filter(
        authority.within(Act.READ, "scope") | Q(action="epoch.published", scope__in=authority.above())
    )
