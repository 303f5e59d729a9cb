"""What says whom a halt reaches: `only`, labels and alerts."""

import json
from contextlib import suppress

from django.db import transaction
from hypothesis import given
from hypothesis import strategies as st

from fleetcontrol.epochs.only import Only
from fleetcontrol.guard import settings
from fleetcontrol.guard.narrowing import Actions
from fleetcontrol.validation.refusals import Invalid
from fleetcontrol.validation.text import checked_labels
from tests.bad_input import values
from tests.bad_input.depth import TALLY, examples
from tests.tripwires.test_alerts import GRAFANA

ONLY = {"workers": ["a"], "labels": {"version": "1"}, "kinds": ["send"], "tools": ["Refund"], "side_effects": True}


@examples(30, 1500)
@given(values.mutated(ONLY) | values.altered(ONLY))
def test_an_only_is_refused_or_means_the_same_when_stored_sent_again_and_read_by_a_guard(given):
    TALLY["only"] += 1
    with suppress(Invalid):
        only = Only.parse(given)
        stored = json.loads(json.dumps(only.as_json(), ensure_ascii=False).encode())
        assert (Only.stored(stored), Actions.read(stored or {})) == (only, only.actions)
        assert same_again(stored) == only.key


def same_again(stored):
    """A resume sends the `only` that the halt was given back with."""
    with suppress(Invalid):
        return Only.parse(stored).key


@examples(30, 1500)
@given(
    values.typed("a", "B", "=", "a=1", ",", " ", '"', "\n", "{", '{"a": 1}', ";")
    | st.dictionaries(values.texts, values.scalars)
)
def test_labels_are_refused_by_name_or_reach_a_child_and_the_server_unchanged(given):
    TALLY["labels"] += 1
    try:
        labels = settings.checked_labels(given)
    except ValueError as error:
        assert "FLEETCONTROL_LABELS" in str(error)  # noqa: PT017
        return
    handed = settings.child_environment(url="", token="", worker_id="", epoch=0, labels=labels)["FLEETCONTROL_LABELS"]
    assert settings.checked_labels(settings.unquoted(handed)) == labels
    with suppress(Invalid):
        assert checked_labels(stored := checked_labels(labels)) == stored


def test_an_alert_that_fires_halts_something_whatever_else_it_holds(fleet, api):
    secret, alert = fleet.secret_of(fleet.person("responder")), GRAFANA["alerts"][0]
    labels = alert["labels"] | {"fleetcontrol_worker": "a"}
    alerts = values.mutated(alert) | values.altered(labels).map(lambda each: alert | {"labels": each})

    @examples(15, 400)
    @given(st.lists(alerts, min_size=1, max_size=2))
    def check(alerts):
        TALLY["alerts"] += 1
        with transaction.atomic():
            answer = api("POST", "/alerts?scope=fleet", secret, GRAFANA | {"alerts": alerts})
            assert answer.status_code == 400 or answer.json()["records"], answer.json()
            transaction.set_rollback(True)

    check()
