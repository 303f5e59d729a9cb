"""Finding loops. A scope's lineage is every scope, here or upstream, whose records reach its feed.

Each is known by a mark, which gives away no name, and comes with the stamp of the newest link on the way to it. So
every link of a loop can see the loop, and they agree on which of them closed it.
"""

import re

from fleetcontrol.audit.chain import digest
from fleetcontrol.audit.writing import write
from fleetcontrol.federation.models import Identity, Upstream
from fleetcontrol.scopes.names import chain
from fleetcontrol.validation.refusals import Conflict

Lineage = dict[str, str]
MAX_MARKS = 5000
_WORD = re.compile(r"[0-9a-f:]{0,65}")


def identity() -> Identity:
    if found := Identity.objects.first():
        return found
    with write(bulk=True):
        return Identity.objects.get_or_create(pk=1)[0]


def mark_of(name: str) -> str:
    own = identity()
    return f"{own.name}:{digest([own.salt, name])[:32]}"


def lineage_of(name: str) -> Lineage:
    lineage = dict.fromkeys(map(mark_of, chain(name)), "")
    for link in Upstream.objects.filter(ended_at=None, scope__name__in=chain(name)):
        for mark, stamp in link.lineage.items():
            newest = max(stamp, _stamp(link))
            lineage[mark] = min(newest, lineage.get(mark, newest))
    return lineage


def refuse_loop(*, follower: str, scope: str) -> None:
    """Upstream, before a row is made for the scope that has the mark `follower`."""
    if follower.partition(":")[0] == identity().name:
        raise Conflict("That would be a loop: an installation cannot follow itself, or a copy of its database.")
    if follower in lineage_of(scope):
        raise Conflict("That would be a loop: the upstream scope already follows this one, directly or through others.")


def closes_a_loop(link: Upstream, lineage: Lineage) -> bool:
    """For links that were added too close together for either to be refused."""
    newest_other = lineage.get(mark_of(link.scope.name))
    return newest_other is not None and newest_other <= _stamp(link)


def read_lineage(sent: object) -> Lineage | None:
    if not isinstance(sent, dict) or len(sent) > MAX_MARKS:
        return None
    return sent if all(isinstance(word, str) and _WORD.fullmatch(word) for word in (*sent, *sent.values())) else None


def _stamp(link: Upstream) -> str:
    return f"{int(link.created_at.timestamp() * 1e6):020}:{digest(link.instance)[:16]}"
