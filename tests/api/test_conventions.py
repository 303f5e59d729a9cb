import pytest
from django.core.management import call_command
from django.utils import timezone

from fleetcontrol.models import Worker
from fleetcontrol.workers.acks import Claim, store_acks


@pytest.fixture
def root(api, fleet):
    secret = fleet.secret_of(fleet.owner)
    return lambda method, path, body=None, **headers: api(method, path, secret, body, **headers)


PAUSE = {"scope": "fleet", "state": "pause", "reason": "a test"}


def test_the_schema_is_valid_openapi(tmp_path):
    call_command("spectacular", "--validate", "--fail-on-warn", "--file", tmp_path / "schema.yml")
    assert "/api/v1/epochs" in (tmp_path / "schema.yml").read_text()


def test_a_pause_as_typed_by_hand_goes_out(client, fleet):
    answer = client.post(
        "/api/v1/epochs/",
        '\ufeff{"scope": " Fleet/ ", "state": "PAUSE ", "reason": "a\\r\\nb", "decision_ref": null, "extra": 1}\r\n',
        content_type="application/x-www-form-urlencoded",
        headers={"Authorization": f"bearer {fleet.secret_of(fleet.owner)} ", "Accept": "text/html"},
    )
    assert (answer.status_code, answer.json()["scope"], answer.json()["reason"]) == (201, "fleet", "a\nb")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"effective_at": "2999-01-01T00:00:00Z"}, "/schedules"),
        ({"effective_at": "2020-01-01T00:00:00"}, "no offset"),
        ({"reason": "x" * 2001, "state": "run"}, "at most 2,000"),
        ({"reason": " \r\n"}, "blank"),
        ({"state": "halt"}, "run, pause, stop"),
        ({"ack_within_seconds": 0}, "between 1 and"),
        ({"escalate_after_seconds": 5, "ack_within_seconds": 6}, "cannot come before"),
    ],
)
def test_a_bad_decision_names_its_field_and_the_cause(root, change, cause):
    answer = root("POST", "/epochs", PAUSE | change)
    assert answer.status_code == 400
    assert cause in answer.json()["errors"][next(iter(change))][0]


@pytest.mark.parametrize(
    ("path", "when"), [("/epochs", {}), ("/schedules", {"effective_at": "2999-01-01T00:00:00Z"})], ids=["now", "later"]
)
def test_a_halts_long_text_is_cut_with_a_warning_and_a_key_across_the_cut_is_still_masked(root, path, when):
    text = {"reason": "x" * 1990 + " sk-proj-Ab3dEf6hIj9kLm2nOp", "decision_ref": "y" * 201, "state": "stop"}
    answer = root("POST", path, PAUSE | text | when).json()
    assert (answer["reason"], answer["decision_ref"]) == ("x" * 1990 + " [masked]", "y" * 200)
    assert [each.split()[1] for each in answer["warnings"]] == ["reason", "decision_ref", "that"]


def test_an_unknown_field_keeps_no_halt_from_going_out_and_lets_nothing_be_loosened(root, fleet):
    stray, worker = {"worker": "crawler-3"}, fleet.enrol()
    for epoch, state in enumerate(["pause", "pause", "stop"]):
        answer = root("POST", "/epochs", PAUSE | stray | {"state": state, "seen_epoch": epoch})
        assert (answer.status_code, answer.json()["warnings"]) == (
            201,
            ["There is no field 'worker', so it was ignored."],
        )
    for refused in (
        root("POST", "/epochs", PAUSE | stray | {"state": "run", "seen_epoch": 3}),
        root("POST", "/epochs", PAUSE | stray | {"seen_epoch": 3}),
        root("POST", "/epochs?worker=crawler-3", PAUSE | {"state": "run", "seen_epoch": 3}),
        root("POST", f"/workers/{worker.pk}/lift", stray | {"reason": "a test"}),
        root("DELETE", "/fences/1", stray),
    ):
        assert (refused.status_code, list(refused.json()["errors"])) == (400, ["worker"])
    assert fleet.standing().state == "stop"


def test_any_other_call_of_a_persons_names_what_it_ignored(root, fleet):
    worker, _ = fleet.enrol(), fleet.pause()
    assert "'why'" in root("POST", f"/workers/{worker.pk}/attest", {"reason": "gone", "why": 1}).json()["warnings"][0]
    assert "'verdicts'" in root("GET", "/reconciliation?scope=fleet&verdicts=overdue").json()["warnings"][0]
    assert "warnings" not in root("GET", "/reconciliation?scope=fleet&verdict=&limit=5").json()


@pytest.mark.parametrize("pasted", ['"{}"', "'{}'", "Bearer {}", '"Bearer {}"'])
def test_a_token_works_as_it_is_pasted(api, fleet, pasted):
    assert api("GET", "/scopes", pasted.format(fleet.secret_of(fleet.owner))).status_code == 200


def test_empty_shell_variables_in_optional_fields_keep_no_stop_from_going_out(root):
    blank = dict.fromkeys(("seen_epoch", "effective_at", "ack_within_seconds", "decision_ref"), "")
    assert root("POST", "/epochs", PAUSE | blank).status_code == 201


def test_a_persons_token_enrols_no_process(root):
    refused = root("POST", "/workers", {"worker_id": "w", "scope": "fleet", "instance": "abc"})
    assert (refused.status_code, root("GET", "/workers").json()["results"]) == (403, [])


def test_a_record_says_whether_someone_has_published_over_the_callers_own_in_this_halt(root, api, fleet):
    def overruled():
        return root("GET", f"/epochs/{fleet.standing().stop_epoch}").json()["overrules_you"]

    other = fleet.person("owner")
    fleet.pause(actor=other)
    assert not overruled()
    root("POST", "/epochs", PAUSE), root("POST", "/epochs", PAUSE)
    assert not overruled()
    fleet.pause(actor=other), root("POST", "/epochs", PAUSE)
    assert overruled()
    fleet.resume(), root("POST", "/epochs", PAUSE)
    assert not overruled()
    fleet.stop()  # By the token's own user, on the board.
    assert overruled()


def test_an_idempotency_key_gives_the_same_record_or_422(root):
    first, again, other = (
        root("POST", "/epochs", b, **{"Idempotency-Key": "k"}) for b in (PAUSE, PAUSE, PAUSE | {"reason": "b"})
    )
    assert (again.status_code, again.json(), other.status_code) == (201, first.json(), 422)


def test_a_mistyped_setting_is_not_ignored(root):
    assert list(root("POST", "/scopes", {"name": "new", "lease_secs": 5}).json()["errors"]) == ["lease_secs"]


@pytest.mark.parametrize(("path", "key"), [("/epochs?", "stop_epoch"), ("/reconciliation?scope=fleet&", "id")])
def test_following_next_gives_each_row_once(root, fleet, path, key):
    for _ in range(5):
        fleet.enrol(), fleet.pause()
    link, pages = f"{path}limit=2", []
    while link:
        page = root("GET", link.removeprefix("http://testserver/api/v1")).json()
        link = page["next"]
        pages.append([row[key] for row in page["results"]])
    assert pages == [[first, first + 1][: 5 - 2 * n] for n, first in enumerate(range(pages[0][0], pages[0][0] + 5, 2))]
    assert root("GET", f"{path}limit=1001").status_code == 400


def test_a_role_shows_its_scopes_and_the_records_above_them_and_nothing_else(api, fleet):
    for scope in ("*", "fleet", "fleet/a", "fleet/a/eu", "fleet/b"):
        fleet.enrol(scope=scope), fleet.pause(scope)
    secret = fleet.secret_of(fleet.person("auditor", "fleet/a"))

    def listed(path, key="scope"):
        return [row[key] for row in api("GET", path, secret).json()["results"]]

    assert listed("/epochs") == ["*", "fleet", "fleet/a", "fleet/a/eu"]
    assert listed("/scopes", "name") == listed("/workers") == ["fleet/a", "fleet/a/eu"]
    above = [row["action"] for row in api("GET", "/audit", secret).json()["results"] if "fleet/a" not in row["scope"]]
    assert above == ["epoch.published"] * 2
    hidden, absent = (api("GET", f"/reconciliation?scope=fleet/{name}", secret) for name in "bc")
    assert hidden.content.replace(b"fleet/b", b"fleet/c") == absent.content


def test_reconciliation_counts_all_and_lists_the_worst_first(root, fleet):
    claimed, draining, _ = (fleet.enrol(name, "fleet/a") for name in ("claimed", "draining", "waiting"))
    fleet.enrol("running", "fleet/b"), fleet.pause("fleet/a")
    fleet.ack(claimed), fleet.ack(draining, stopped=False)
    report = root("GET", "/reconciliation?scope=fleet").json()
    assert [row["verdict"] for row in report["results"]] == ["waiting", "draining", "claimed", "running"]
    assert (report["state"], report["expected"], report["unaccounted"], report["counts"]["overdue"]) == ("run", 3, 2, 0)
    narrowed = root("GET", "/reconciliation?scope=fleet&verdict=Claimed").json()
    assert ([row["worker_id"] for row in narrowed["results"]], narrowed["counts"]) == (["claimed"], report["counts"])


def test_a_browsers_login_carries_no_authority_in_the_api(client, fleet):
    client.force_login(fleet.owner.user)
    assert client.post("/api/v1/epochs", PAUSE, "application/json").status_code == 401


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("GET", "/nothing", 404), ("PUT", "/epochs", 405), ("GET", f"/workers/{10**30}", 404)],
)
def test_an_unknown_route_answers_in_the_same_shape(root, method, path, status):
    answer = root(method, path)
    assert (answer.status_code, set(answer.json())) == (status, {"detail", "errors"})


@pytest.mark.parametrize("path", ["/reconciliation?scope=fleet&", "/workers?"])
def test_a_full_page_of_workers_that_have_all_acknowledged_can_be_read(root, fleet, path):
    """Django's prefetch of a foreign key asks SQLite for more than its limit of 1,000 terms."""
    row = {"worker_id": "w", "scope": fleet.standing().scope, "enrolled_at": timezone.now(), "enrolled_epoch": 0}
    rows = Worker.objects.bulk_create(Worker(secret_hash=str(number), **row) for number in range(1001))
    store_acks([(each.pk, Claim("w", 0, False)) for each in rows])
    assert [each["ack"]["enforced_epoch"] for each in root("GET", f"{path}limit=1000").json()["results"]] == [0] * 1000
