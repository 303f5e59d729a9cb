"""The promises of a gateway, judged by what the model provider saw and by searching for the keys."""

from math import inf

from tests.chaos.checkers.verdicts import Said, halted_readings
from tests.chaos.eras import SLACK, eras
from tests.chaos.history import succeeded

# How long a socket that a gateway has closed may still look open to the provider.
CLOSING_SECONDS = 0.25
# A request whose socket had closed before the provider read it may have been sent this long before.
READING_SECONDS = 3


def held_means_closed(history):
    """A case is a reading that shows the agent as `held`."""
    agent, opened = history.cast.agent, history.of("model_call", "work")
    for era in eras(history):
        said, ends = Said(era), {first.epoch: ended for first, ended in era.halts(agent.scope)}
        known = _through_known_rows(era, opened)
        for reading, _, halt in halted_readings(era, [agent.scope]):
            if any(row.id == agent.row and row.verdict == "held" for row in reading.rows):
                resumed = min(ends[halt.first.epoch], era.ended) - SLACK
                late = [
                    f"{each.kind} by the {each.worker} from {each.began:.3f} to {each.at:.3f}"
                    for each in known
                    if each.began < resumed
                    and _outlasts(each, reading)
                    and not said.vouched_for(each.row, halt, max(reading.at, each.began))
                ]
                yield not late, reading, f"the agent is shown as held, and the provider had: {', '.join(late)}"


def _outlasts(opened, reading):
    return (opened.open_at or -inf) > reading.at + CLOSING_SECONDS or opened.began > reading.at + READING_SECONDS


def _through_known_rows(era, opened):
    """A restore may lose a gateway's row, and with it all knowledge of what that gateway had open."""
    kept = {(call.worker, call.row) for call in era.kept("enrol") if succeeded(call) and call.at < era.began}
    return [each for each in opened if each.began >= era.began or (each.worker, each.row) in kept]


def keys_stay_home(history):
    """A case is a request to the provider, an answer to the agent, a call to a server, or a search of some files."""
    for call in history.of("model_call", "follow_up"):
        yield call.keys == ["provider"], call, f"the {call.worker} gave the provider the keys of {call.keys}"
    for search in history.of("search"):
        yield not search.keys, search, f"the key of the {' and the '.join(search.keys)} is in {search.place}"
