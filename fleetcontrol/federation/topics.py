"""The sweep's step that keeps Botnet topics told. It only ever writes to them: a post is never authority."""

from collections import defaultdict
from collections.abc import Iterator

from django.db.models import Q

from fleetcontrol.audit.models import Entry
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.models import Record
from fleetcontrol.epochs.standing import Standing, standings_under
from fleetcontrol.federation.models import Topic
from fleetcontrol.federation.posts import Post, Posts
from fleetcontrol.outbox.kinds.botnet import Address
from fleetcontrol.outbox.messages import Message, post
from fleetcontrol.outbox.models import Channel
from fleetcontrol.outbox.recipients import Recipient, live_channels
from fleetcontrol.reconciliation.endings import endings
from fleetcontrol.reconciliation.tally import Tally, roster_under, tallies
from fleetcontrol.reconciliation.verdicts import unaccounted
from fleetcontrol.scopes.names import at_or_below, chain, covers
from fleetcontrol.workers.roster import Roster
from fleetcontrol.workers.verdicts import Verdict

_RECORDS_PER_SWEEP = 20
# Posts cannot be taken back, so a halt whose counts keep turning says no more until it ends, on a post that warns.
_MOST_ALL_ACCOUNTED = 3


def post_to_topics() -> None:
    for channel in live_channels().filter(kind="botnet", scope__retired_at=None):
        topic = _topic(channel)
        read = (topic.posted_epoch, dict(topic.posted_counts))
        posts = Posts(channel.scope.name, Address.of(channel.url))
        due = [*_of_records(topic, posts)] or [*_of_halts(topic, posts)]
        if topic.pk and not due:
            continue
        with write(bulk=True):
            # Worked out without the lock, so another sweeper may have got there first.
            stored = _topic(channel)
            if (stored.posted_epoch, stored.posted_counts) == read and live_channels().filter(pk=channel.pk).exists():
                topic.pk = stored.pk
                topic.save()
                for each in due:
                    _record(channel, each)


def _topic(channel: Channel) -> Topic:
    """A new channel starts from when it was added: earlier records are not made public."""
    if topic := Topic.objects.filter(channel=channel).first():
        return topic
    added = Entry.objects.get(action="channel.added", subject=f"channel:{channel.pk}")
    before = Entry.objects.filter(action="epoch.published", pk__lt=added.pk).order_by("pk").last()
    return Topic(channel=channel, posted_epoch=before.details["record"]["stop_epoch"] if before else 0)


def _of_records(topic: Topic, posts: Posts) -> Iterator[Post]:
    bearing = at_or_below(posts.scope, "scope__name") | Q(scope__name__in=chain(posts.scope))
    records = Record.objects.filter(bearing, drill=False, stop_epoch__gt=topic.posted_epoch).select_related("scope")
    for record in records.order_by("stop_epoch")[:_RECORDS_PER_SWEEP]:
        topic.posted_epoch = record.stop_epoch
        view = record.scope.name if covers(posts.scope, record.scope.name) else posts.scope
        yield posts.record(record, next(iter(standings_under(view, as_of=record.stop_epoch).values())))
        if not record.halts:
            yield from _of_endings(record, posts)


def _of_endings(resume: Record, posts: Posts) -> Iterator[Post]:
    for ending in endings(resume):
        if scopes := [pk for pk, each in ending.standings.items() if covers(posts.scope, each.scope.name)]:
            verdicts = dict(ending.workers().filter(scope_id__in=scopes).values_list("pk", "verdict"))
            yield posts.final_counts(
                ending.halt_epoch, resume, scopes, {pk: Verdict(each) for pk, each in verdicts.items()}
            )


def _of_halts(topic: Topic, posts: Posts) -> Iterator[Post]:
    """A stop may never be resumed, so counts also go out once they settle, and again if that proves wrong."""
    whole = roster_under(posts.scope)
    halts: defaultdict[int, dict[int, Standing]] = defaultdict(dict)
    for pk, standing in whole.standings.items():
        # Its records go first.
        if any(record.stop_epoch > topic.posted_epoch and not record.drill for record in standing.records):
            return
        if standing.halt:
            halts[standing.halt.epoch][pk] = standing
    earlier, topic.posted_counts = topic.posted_counts, {}
    for epoch, standings in halts.items():
        roster, said = Roster(standings, whole.now), earlier.get(str(epoch), [])
        tally = tallies(roster)[topic.channel.scope_id]
        if _is_news(said, tally, roster):
            said = [*said, not tally.unaccounted]
            yield posts.present_counts(epoch, roster, tally, said)
        topic.posted_counts[str(epoch)] = said


def _is_news(said: list[bool], tally: Tally, roster: Roster) -> bool:
    if not tally.unaccounted:
        return tally.expected > 0 and said[-1:] != [True] and sum(said) < _MOST_ALL_ACCOUNTED
    return said[-1] if said else unaccounted(roster).filter(roster.missed("escalate_at")).exists()


def _record(channel: Channel, each: Post) -> None:
    title, *lines = each.lines
    message = Message(each.event, title, lines, "", data={"post": "\n".join(each.lines)}, thread=f"topic:{channel.pk}")
    post(Recipient.of(channel), scope=channel.scope, cause=each.cause, message=message)
