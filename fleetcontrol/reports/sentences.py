"""Each entry of the history as a sentence that names the people and the workers in it."""

import re
from collections.abc import Iterable
from contextlib import suppress
from string import Formatter
from typing import Any, TypeVar

from fleetcontrol.audit import bulk
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.chain import digest, hashed_fields
from fleetcontrol.audit.models import Entry, details_of
from fleetcontrol.drills.models import Kind
from fleetcontrol.drills.results import Result
from fleetcontrol.epochs.models import Record
from fleetcontrol.scopes.names import is_rehearsal
from fleetcontrol.workers.models import Worker

NOT_RECORDED = "(not recorded)"
_Entry = TypeVar("_Entry", bound=Entry)
_NAMED = 10
_ROW = re.compile("worker:([0-9]{1,18})")
_TIME = re.compile(r"^(\d{4}-\d\d-\d\d)T(\d\d:\d\d:\d\d)[.\d]*Z$")
_SYSTEM = {
    "system:server": "The server",
    "system:command-line": "Someone on the server's host",
    "system:sso": "Sign-on",
    "system:gate": "The gate",
}
_DECIDED = {"run": "resumed", "pause": "paused", "stop": "stopped"}
# The details that are added to a sentence, wherever an entry has them.
_REMARKS = ("reason", "error", "trouble", "note", "because", "why", "findings")

# A name in braces is a property of `_Facts`, or else one of the entry's details.
_SENTENCES = {
    Action.EPOCH_PUBLISHED: "{decision}",
    Action.COUNTER_MOVED: "{who} moved the epoch counter from {before} past {past}.",
    Action.SCHEDULE_ADDED: "{who} scheduled a {state} of {scope}{extent} for {effective_at}.",
    Action.SCHEDULE_PUBLISHED: "Schedule {number} fell due, and was published.",
    Action.SCHEDULE_SKIPPED: "Schedule {number} fell due, and was skipped.",
    Action.SCHEDULE_CANCELLED: "{who} called off schedule {number}.",
    Action.RESUME_REQUESTED: "{who} asked to loosen epoch {lifts}, as resume {number}.",
    Action.RESUME_APPROVED: "{who} approved resume {number}.",
    Action.RESUME_OVERRIDDEN: "{who} approved resume {number} in place of a second owner.",
    Action.RESUME_DONE: "Resume {number} ended with epoch {epoch}.",
    Action.RESUME_CALLED_OFF: "{who} called off resume {number}.",
    Action.SCOPE_ADDED: "{who} added the scope {scope}.{settings}",
    Action.SCOPE_CHANGED: "{who} changed the settings of {scope}.{settings}",
    Action.SCOPE_RETIRED: "{who} retired the scope {scope}.",
    Action.GRANT_ADDED: "{who} made {user} {role} of {scope}.",
    Action.GRANT_REVOKED: "{who} took the role {role} of {scope} from {user}.",
    Action.GRANT_LAST_OWNER_LOST: "{user} left the group {group}, so {scope} has lost its last owner.",
    Action.TOKEN_ADDED: "{who} added {token}.",
    Action.TOKEN_ROTATED: "{who} rotated {token}. Its old secret works until {overlap_until}.",
    Action.TOKEN_REVOKED: "{who} revoked {token}.",
    Action.USER_ADDED: "{who} added the account {number}.",
    Action.USER_INVITED: "{who} made a one-time link for {number}.",
    Action.USER_REMOVED: "{who} removed the account {number}.",
    Action.USER_EMAIL_CHANGED: "{who} changed the e-mail address of {number}.",
    Action.USER_PASSWORD_CHANGED: "{who} set the password of {number}.",
    Action.USER_THROTTLED: "Logins as {number} were slowed down, after {count} wrong {guesses}.",
    Action.USER_TOTP_ENABLED: "{who} turned two-step login on.",
    Action.USER_TOTP_DISABLED: "{who} turned two-step login off for {number}.",
    Action.USER_RECOVERY_CODE_USED: "{who} used a recovery code, and has {left} left.",
    Action.USER_RECOVERY_CODES_REPLACED: "{who} replaced their recovery codes.",
    Action.WORKER_ENROLLED: "{workers} enrolled.",
    Action.WORKER_DECLARED: "{who} declared the worker {workers}.",
    Action.WORKER_TOOK_UP: "A new process took up the row of {workers}.",
    Action.WORKER_SIGNED_OFF: "{workers} signed off.",
    Action.WORKER_ENDED: "{who} saw {workers} end.",
    Action.WORKER_WITNESS_WRONG: "{workers} was heard from, though {witness} had said that it had ended.",
    Action.WORKER_FORGOTTEN: "{workers} was forgotten, after a long silence.",
    Action.WORKER_RETIRED: "{who} retired {workers}.",
    Action.WORKER_RESUMED: "Epoch {epoch} ended the halt for {workers}.",
    Action.WORKER_ATTESTED: "{who} vouched for {workers}.",
    Action.WORKER_UNATTESTED: "{who} took back the vouching for {workers}.",
    Action.WORKER_UNLINKED: "The installation {workers} no longer follows {scope}.",
    Action.WORKER_CONTRADICTED: "{workers} acted, or tried to, at {at}, after the halt: {action} (from {actor})",
    Action.WORKER_UNKNOWN: "{who} saw {workers} act, which never enrolled: {action}",
    Action.WORKER_AHEAD: "{workers} knows epoch {epoch}, which this database never published.",
    Action.ACK_STORED: "Acknowledgements were stored: {count}.",
    Action.ACTIVITY_STORED: "{who} reported actions that it saw: {count}.",
    Action.INTERRUPTIONS_STORED: "Interruptions were stored: {count}.",
    Action.INTERRUPTION_DEALT_WITH: "{who} dealt with interruption {number}, of {worker_id}.",
    Action.VERDICTS_LOGGED: "New verdicts: {verdicts}.",
    Action.BACKEND_ASSIGNED: "{who} let the admins of {scope} use the back end {number}.",
    Action.BACKEND_UNASSIGNED: "{who} took the back end {number} from the admins of {scope}.",
    Action.CREDENTIAL_ATTACHED: "{who} attached the credential {ref} in {backend} to {workers}.",
    Action.CREDENTIAL_DETACHED: "{who} detached the credential {ref} in {backend} from {workers}.",
    Action.FENCE_REQUESTED: "{who} requested a fence on {workers}.",
    Action.FENCE_GATE_CLOSED: "The gate was closed to {workers}.",
    Action.FENCE_APPLIED: "{backend} was told to disable {ref}, held by {workers}.",
    Action.FENCE_READ_BACK: "{backend} showed {ref} as disabled, held by {workers}.",
    Action.FENCE_COMPLETED: "The fence on {workers} is complete.",
    Action.FENCE_FAILED: "{backend} failed to change {ref}, held by {workers}.",
    Action.FENCE_UNDONE: "{ref} in {backend} was no longer disabled, held by {workers}.",
    Action.FENCE_LAPSED: "The fence on {workers} is no longer complete.",
    Action.FENCE_KEPT: "The fence on {workers} stays past its halt.",
    Action.FENCE_RELEASED: "{who} lifted the fence on {workers}.",
    Action.FENCE_GATE_OPENED: "The gate was opened to {workers}.",
    Action.FENCE_LIFTED: "{backend} restored {ref}, held by {workers}.",
    Action.CHANNEL_ADDED: "{who} added {channel}, at step {step}.",
    Action.CHANNEL_CHANGED: "{who} changed {channel}, now at step {step}.",
    Action.CHANNEL_TESTED: "{who} sent a test to {channel}.",
    Action.CHANNEL_REMOVED: "{who} removed {channel}.",
    Action.DELIVERY_RECORDED: "Message {number} was written, of the type {event}.",
    Action.DELIVERY_SENT: "Message {number} was delivered.",
    Action.DEADLINE_MISSED: "The deadline in the halt of epoch {number} was missed by {workers}.",
    Action.ESCALATION_OPENED: "Escalation {number} was opened.",
    Action.ESCALATION_REOPENED: "Escalation {number} was opened again.",
    Action.ESCALATION_PAGED: "People were paged for escalation {number}.",
    Action.ESCALATION_TAKEN: "{who} took escalation {number}, until {until}.",
    Action.ESCALATION_CLOSED: "Escalation {number} was closed.",
    Action.UPSTREAM_ADDED: "{who} made {scope} follow {upstream_scope} at {url}.",
    Action.UPSTREAM_ENTERED_AGAIN: "{who} entered the token for {url} again.",
    Action.UPSTREAM_UNREACHABLE: "{url} has not been heard for a lease.",
    Action.UPSTREAM_REACHED: "{url} was heard again.",
    Action.UPSTREAM_ENDED: "{who} ended the link to {url}.",
    Action.UPSTREAM_LEFT: "This installation left the roster of {url}.",
    Action.TRIPWIRE_ADDED: "{who} added tripwire {number}: {limit} {measure} in {per_seconds} s, for each {each}.",
    Action.TRIPWIRE_REMOVED: "{who} removed tripwire {number}: {limit} {measure} in {per_seconds} s, for each {each}.",
    Action.TRIPWIRE_TRIPPED: "A tripwire tripped.",
    Action.ALERTS_FIRED: "{who} reported that alerts fired: {alerts}.",
    Action.ALERTS_RESOLVED: "{who} reported that alerts were resolved, which resumes nothing: {alerts}.",
    Action.ALARM_RAISED: "{workers} raised an alarm.",
    Action.READINESS_CHECKED: "The check of readiness by {actor} {outcome}",
    Action.DRILL_SCHEDULED: "{who} scheduled a {drill} every {every_days} days, from {first_at}.",
    Action.DRILL_UNSCHEDULED: "{who} ended the schedule of each {drill}.",
    Action.DRILL_SKIPPED: "A scheduled {drill} was skipped.",
    Action.DRILL_STARTED: "{who} started a {drill}.",
    Action.DRILL_ENDED: "The {drill} {outcome}",
    Action.SPARE_SET: "{who} made {ref} in {backend} the spare credential of {scope}.",
    Action.SPARE_REMOVED: "{who} removed the spare credential {ref} in {backend}.",
    Action.DESTINATION_ALLOWED: "{who} let the channels and links of {scope} reach {address}.",
    Action.DESTINATION_WITHDRAWN: "{who} closed {address} to the channels and links of {scope}.",
    Action.SECRETS_REKEYED: "{who} encrypted the stored secrets under the key {key}.",
    Action.SECRETS_FORGOTTEN: "{who} gave up restoring these credentials: {credentials}.",
    Action.BACKUP_RESTORED: "{who} restored the backup of {taken_at}.",
    Action.DATABASE_MOVED: "{who} moved the installation to PostgreSQL.",
}


def sentences(entries: Iterable[_Entry]) -> list[tuple[_Entry, str]]:
    """Each entry with its sentence, at one query for the names of their subjects."""
    entries = list(entries)
    names = names_of(name for e in entries for name in (e.actor, e.subject, *subjects_in(e.details)[:_NAMED]))
    return [(entry, _sentence(entry, names)) for entry in entries]


def _sentence(entry: Entry, names: dict[str, str]) -> str:
    try:
        facts, words = _Facts(entry, names), _SENTENCES[Action(entry.action)]
        told = words.format_map({name: facts.get(name) for _, name, _, _ in Formatter().parse(words) if name})
        remarks = [facts.get(name) for name in _REMARKS if entry.details.get(name)]
        return " ".join([told, *(f"“{remark}”" for remark in remarks)])
    except (AttributeError, LookupError, TypeError, ValueError):
        return "This entry cannot be read."


def is_altered(entry: Entry) -> bool:
    """Whether it no longer gives its own hash. Only verifying the chain shows that none was replaced or removed."""
    with suppress(AttributeError, TypeError, ValueError):
        return digest(hashed_fields(entry)) != entry.hash
    return True


def subjects_in(details: Any) -> list[str]:
    """Whom an entry about a batch lists."""
    listed = details_of(details).get("subjects")
    return list(map(str, listed)) if isinstance(listed, list) else []


def names_of(subjects: Iterable[str]) -> dict[str, str]:
    """What people call these subjects: a worker by its id, and any other as in "token 5"."""
    names = {subject: subject.replace(":", " ", 1) for subject in subjects}
    if ids := [int(found[1]) for subject in names if (found := _ROW.fullmatch(subject))]:
        rows = Worker.objects.filter(pk__in=bulk.among(ids)).values_list("pk", "worker_id")
        names |= {f"worker:{pk}": worker_id for pk, worker_id in rows}
    return names


class _Facts:
    def __init__(self, entry: Entry, names: dict[str, str]) -> None:
        self._entry, self._details, self._names = entry, dict(entry.details), names

    def get(self, name: str) -> str:
        return _words(getattr(self, name) if hasattr(_Facts, name) else self._details.get(name, NOT_RECORDED))

    @property
    def who(self) -> str:
        actor = self._entry.actor
        if Worker.pk_in(actor):
            return self._names[actor]
        return _SYSTEM.get(actor) or (actor.replace(":", " ").capitalize() if ":" in actor else actor)

    @property
    def actor(self) -> str:
        return self.who[0].lower() + self.who[1:] if self._entry.actor in _SYSTEM else self.who

    @property
    def scope(self) -> str:
        return "everything" if self._entry.scope == "*" else self._entry.scope

    @property
    def number(self) -> str:
        return self._entry.subject.partition(":")[2]

    @property
    def workers(self) -> str:
        if "worker_id" in self._details:
            return str(self._details["worker_id"])
        subjects = self._details.get("subjects") or [self._entry.subject]
        if not subjects[0].startswith(("worker:", "token:")):
            return "some workers"
        names = [self._names[each] for each in subjects[:_NAMED]]
        more = self._details.get("count", len(subjects)) - len(names)
        return ", ".join(names) + (f" and {more:,} more" if more > 0 else "")

    @property
    def verdicts(self) -> str:
        changes = self._entry.verdict_changes.select_related("worker").order_by("pk")[:_NAMED]
        said = [f"{each.worker.worker_id} ({each.get_verdict_display()})" for each in changes]
        more = self._details["count"] - len(said)
        return ", ".join(said) + (f" and {more:,} more" if more > 0 else "")

    @property
    def decision(self) -> str:
        record = self._details["record"]
        did = "called the roll of" if is_roll_call(record) else _DECIDED[record["state"]]
        owners = " and ".join(filter(None, [record["stop_owner"], record.get("approved_by")]))
        return f"{_SYSTEM.get(owners, owners)} {did} {self.scope}{self.extent}. “{record['reason']}”"

    @property
    def extent(self) -> str:
        terms = self._details.get("record", self._details)
        words = Record(only=terms.get("only"), spare_percent=terms.get("spare_percent", 0)).extent
        return f" ({words})" if words else ""

    @property
    def settings(self) -> str:
        now, before = self._details.get("after") or self._details.get("settings") or {}, self._details.get("before", {})
        said = [
            f"{name} is {_words(now.get(name) or 'inherited')}"
            + (f", and was {_words(before.get(name) or 'inherited')}" if "before" in self._details else "")
            for name in sorted({*now, *before})
            if now.get(name) != before.get(name)
        ]
        return f" Its {'; '.join(said)}." if said else ""

    @property
    def because(self) -> str:
        return str(self._details["because"]).replace("_", " ")

    @property
    def token(self) -> str:
        name, user = self._details.get("name"), self._details.get("user")
        return f"{self.get('kind')} token {self.number}{f' ({name})' * bool(name)}{f' of {user}' * bool(user)}"

    @property
    def channel(self) -> str:
        return f"the {self.get('service')} channel {self._details.get('name') or self.number}"

    @property
    def drill(self) -> str:
        return str(Kind(self._details["kind"]).label)

    @property
    def outcome(self) -> str:
        checks, passed = self._details["checks"], self._details.get("passed", self._details.get("ready"))
        failures = [each["detail"] for each in checks if each["result"] == Result.FAILED]
        unknown = [each["detail"] for each in checks if each["result"] == Result.UNKNOWN]
        return " ".join(["passed." if passed else "failed.", *(failures or unknown)])


def is_roll_call(record: dict[str, Any]) -> bool:
    return bool(record.get("drill")) and not is_rehearsal(record["scope"])


def _words(value: Any) -> str:
    if isinstance(value, list):
        more = f" and {len(value) - _NAMED:,} more" if len(value) > _NAMED else ""
        return ", ".join(map(_words, value[:_NAMED])) + more
    return _TIME.sub(r"\1 \2 UTC", str(value))
