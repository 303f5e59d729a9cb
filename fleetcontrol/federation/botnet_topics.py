"""Keeping Botnet topics told. It only ever writes to them: a post is never authority."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from django.db.models import Q

from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.models import Entry
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.announcing import DONE, what_stays
from fleetcontrol.epochs.models import LOCAL, Record
from fleetcontrol.epochs.standing import Standing, standings_under
from fleetcontrol.federation.models import Topic
from fleetcontrol.notifications.kinds.botnet import Address
from fleetcontrol.notifications.messages import Message, inert, post, when
from fleetcontrol.notifications.models import Channel, MessageType
from fleetcontrol.notifications.recipients import Recipient, live_channels
from fleetcontrol.scopes.names import at_or_below, chain, covers
from fleetcontrol.verdicts.endings import endings
from fleetcontrol.verdicts.tally import Tally, doubts, roster_under, tallies
from fleetcontrol.verdicts.verdict import unaccounted
from fleetcontrol.workers.models import Ack, Worker
from fleetcontrol.workers.roster import Roster
from fleetcontrol.workers.verdict_names import UNACCOUNTED, Verdict

_NO_AUTHORITY = "This post explains and orders nothing. Workers obey only their own feed."
_MOST_LISTED = 10
_OUTCOMES = {
    "canceled": "canceled, because they were cut short before any side effect and had no result worth keeping",
    "failed": "failed, by an error or by being cut short after a side effect",
    "completed": "completed, in whole or in part",
    "input_required": "waiting to hear whether a partial result has value",
}
_RECORDS_PER_SWEEP = 20
# Posts cannot be taken back, so a halt whose counts keep turning says no more until it ends, on a post that warns.
_MOST_ALL_ACCOUNTED = 3


@dataclass(frozen=True)
class Post:
    event: MessageType
    cause: str
    lines: list[str]


@dataclass(frozen=True)
class Posts:
    """Those of one channel, which speak only of `scope`, what is below it, and the records above it."""

    scope: str
    address: Address

    def record(self, record: Record, after: Standing) -> Post:
        by = f" by {inert(record.stop_owner)}" if self.address.names else ""
        what = f"Part of {record.scope.name}" if record.is_narrow else record.scope.name
        lines = [f"{what} was {DONE[record.state]}{by} at {when(record.effective_at)} (epoch {record.stop_epoch})."]
        if record.source != LOCAL:
            lines.append("The record comes from a link to another installation.")
        if self.address.text:
            lines.append(f"Reason: {inert(record.reason, 500)}")
            lines += [f"Decision: {inert(record.decision_ref)}"] if record.decision_ref else []
        if record.halts:
            lines.append(f"Workers must answer by {when(record.ack_required_by)}.")
        lines += what_stays(record, after)
        return Post(MessageType.EPOCH_PUBLISHED, f"epoch:{record.stop_epoch}", [*lines, _NO_AUTHORITY])

    def present_counts(self, halt: int, roster: Roster, tally: Tally, said: list[bool]) -> Post:
        lead = "Correction to the counts" if said[-2:] == [True, False] else "Counts"
        lines = [
            f"{lead} for the halt of epoch {halt} in {self.scope}, at {when(roster.now)}. The halt goes on.",
            *self._counts(
                tally, unaccounted(roster).order_by("rank", "pk").values_list("pk", flat=True)[:_MOST_LISTED]
            ),
            *self._tasks(halt, None, {each.scope.pk for each in roster.each()}),
        ]
        return Post(MessageType.HALT_COUNTED, f"counts:{halt}:{len(said)}", [*lines, _NO_AUTHORITY])

    def final_counts(self, halt: int, resume: Record, scopes: list[int], verdicts: Mapping[int, Verdict]) -> Post:
        missing = sorted(pk for pk, verdict in verdicts.items() if verdict in UNACCOUNTED)
        lines = [
            f"Final counts for the halt of epoch {halt} in {self.scope}, where epoch {resume.stop_epoch} ended it.",
            *self._counts(Tally(Counter(verdicts.values())), missing[:_MOST_LISTED]),
            *self._tasks(halt, resume, scopes),
        ]
        return Post(MessageType.HALT_ENDED, f"final:{halt}:{resume.stop_epoch}", [*lines, _NO_AUTHORITY])

    def _counts(self, tally: Tally, missing: Collection[int]) -> list[str]:
        if not tally.expected:
            return ["No workers were known, so nothing is confirmed stopped."]
        counts = ", ".join(f"{verdict.label}: {count:,}" for verdict in Verdict if (count := tally.counts[verdict]))
        lines = [f"{tally.unaccounted:,} of {tally.expected:,} unaccounted for ({counts})."]
        if self.address.names and tally.unaccounted:
            names = Worker.objects.filter(pk__in=list(missing)).order_by("pk").values_list("worker_id", flat=True)
            lines.append(f"They include: {', '.join(inert(name, 60) for name in names)}.")
        return lines

    def _tasks(self, halt: int, resume: Record | None, scopes: Collection[int]) -> list[str]:
        """Each task counts once, by the last that its worker said of it."""
        acks = Ack.objects.filter(row__scope_id__in=list(scopes), enforced_epoch__gte=halt, outcomes__isnull=False)
        acks = acks.filter(enforced_epoch__lt=resume.stop_epoch) if resume else acks
        listed = acks.order_by("pk").values_list("row_id", "outcomes")
        tasks = {(row, each["task"]): each for row, outcomes in listed for each in outcomes or ()}.values()
        ended = Counter(each["outcome"] for each in tasks)
        lines = [f"Tasks {words}: {ended[name]:,}." for name, words in _OUTCOMES.items() if ended[name]]
        if self.address.text:
            reasons = Counter(each["reason"] for each in tasks if each["outcome"] == "canceled" and each["reason"])
            lines += [f"Canceled ({count:,}): {inert(why)}" for why, count in reasons.most_common(_MOST_LISTED)]
        return [f"What workers say of their tasks during the halt of epoch {halt}:", *lines] if lines else []


def post_to_topics() -> None:
    for channel in live_channels().filter(kind="botnet", scope__retired_at=None):
        if not channel.is_readable:
            continue  # Its URL says what may be made public. It catches up once that can be read.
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
    added = Entry.objects.get(action=Action.CHANNEL_ADDED, subject=f"channel:{channel.pk}")
    before = Entry.objects.filter(action=Action.EPOCH_PUBLISHED, pk__lt=added.pk).order_by("pk").last()
    return Topic(channel=channel, posted_epoch=before.details["record"]["stop_epoch"] if before else 0)


def _of_records(topic: Topic, posts: Posts) -> Iterator[Post]:
    bearing = at_or_below(posts.scope, "scope__name") | Q(scope__name__in=chain(posts.scope))
    records = Record.objects.filter(bearing, drill=False, stop_epoch__gt=topic.posted_epoch).select_related("scope")
    for record in records.order_by("stop_epoch")[:_RECORDS_PER_SWEEP]:
        topic.posted_epoch = record.stop_epoch
        view = record.scope.name if covers(posts.scope, record.scope.name) else posts.scope
        yield posts.record(record, next(iter(standings_under(view, as_of=record.stop_epoch).values())))
        if not record.halts or record.spare_percent:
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
    records = (record for standing in whole.standings.values() for record in standing.all_records)
    if any(record.stop_epoch > topic.posted_epoch and not record.drill for record in records):
        return  # Its records go first.
    earlier, topic.posted_counts = topic.posted_counts, {}
    for epoch, roster in whole.parts(lambda each: each.halt.epoch if each.halt else None).items():
        said = earlier.get(str(epoch), [])
        tally = tallies(roster)[topic.channel.scope_id]
        if _is_news(said, tally, roster, posts.scope):
            said = [*said, not tally.unaccounted]
            yield posts.present_counts(epoch, roster, tally, said)
        topic.posted_counts[str(epoch)] = said


def _is_news(said: list[bool], tally: Tally, roster: Roster, scope: str) -> bool:
    if not tally.unaccounted:
        is_new = tally.expected > 0 and said[-1:] != [True] and sum(said) < _MOST_ALL_ACCOUNTED
        return is_new and not any(doubts(roster_under(scope)).values())
    return said[-1] if said else unaccounted(roster).filter(roster.missed("escalate_at")).exists()


def _record(channel: Channel, each: Post) -> None:
    title, *lines = each.lines
    message = Message(each.event, title, lines, "", data={"post": "\n".join(each.lines)}, thread=f"topic:{channel.pk}")
    post(Recipient.of(channel), scope=channel.scope, cause=each.cause, message=message)
