"""`apply` and `export`, from the command's own reading of a file to the database."""

import tomllib
from pathlib import Path

import pytest
from django.db import transaction
from hypothesis import given
from hypothesis import strategies as st

from fleetcontrol.cli import Failure, settings_file
from fleetcontrol.configuration import applying
from fleetcontrol.configuration.shape import File, Scope
from fleetcontrol.destinations.allowing import allow_destination
from fleetcontrol.drills.schedules import schedule_drill
from fleetcontrol.fencing.credentials import assign_backend, attach_credential
from fleetcontrol.models import Channel, Entry, Head, Record
from fleetcontrol.reports.verify_database import verify
from fleetcontrol.scopes.authority import Authority, live_scopes
from fleetcontrol.scopes.grants import grant_role
from fleetcontrol.scopes.tokens import add_scope_token
from fleetcontrol.tripwires.wires import live_tripwires
from tests.bad_input.depth import TALLY, examples

EXAMPLE = (Path(__file__).parents[2] / "docs/examples/settings.toml").read_text()
HOOK = "http://127.0.0.1:9/hook/s3cret"


@pytest.fixture
def command(fleet, api, tmp_path, monkeypatch, capsysbinary):
    """`command("apply", TEXT, ...)` gives its exit status and all that it printed."""

    class InProcess:
        secret = fleet.secret_of(fleet.owner)

        def get(self, path):
            return api("GET", f"/{path}", self.secret).json()

        def post(self, path, **body):
            answer = api("POST", f"/{path}", self.secret, body)
            assert answer.status_code in (200, 400, 403, 409), answer.json()
            if answer.status_code != 200:
                raise Failure(answer.json()["detail"])
            return answer.json()

    def run(name, text=None, *options):
        if text is not None:
            (path := tmp_path / "settings.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
            options = (str(path), *options)
        try:
            return settings_file.main(name, list(options)), b"".join(capsysbinary.readouterr()).decode()
        except Failure as failure:
            return 1, str(failure)

    monkeypatch.setattr(settings_file, "Remote", InProcess)
    monkeypatch.setenv("ONCALL_URL", HOOK)
    run.remote = InProcess
    return run


def head():
    return Head.objects.get().entry


def test_a_check_changes_nothing_and_applying_twice_changes_nothing_more(fleet, command):
    before = head()
    status, planned = command("apply", EXAMPLE, "--check")
    assert (status, head(), "+ channel of fleet:research-prod: on-call" in planned) == (1, before, True)
    status, made = command("apply", EXAMPLE)
    assert (status, made.splitlines()[:8]) == (0, planned.splitlines()[:8])
    assert {(entry.actor, "via" in entry.details) for entry in Entry.objects.filter(pk__gt=before)} == {
        ("ops-lead", True)
    }
    assert ("s3cret" in made, Channel.objects.get().secret in made, Channel.objects.get().url) == (False, False, HOOK)
    after = head()
    assert [command("apply", EXAMPLE, *flags) for flags in ((), ("--check", "--prune"))] == [(0, "No changes.\n")] * 2
    assert (head(), verify(Authority(fleet.owner)).findings) == (after, ())


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + EXAMPLE.replace("\n", "\r\n"),
        EXAMPLE.replace("\n", "\r"),
        EXAMPLE.replace('"fleet:research-prod"', '" Fleet:Research-Prod/"').replace(
            '["ops-lead"]', '["Ops-Lead ", "ops-lead"]'
        ),
        EXAMPLE.replace("owners", "Owners")
        .replace("url_env", "URL_ENV")
        .replace('"usd", limit = 50', '"USD", limit = 50.0'),
    ],
)
def test_a_file_as_people_save_it_is_the_same_file(command, saved):
    assert command("apply", saved)[0] == 0
    assert command("apply", EXAMPLE, "--check", "--prune") == (0, "No changes.\n")


def test_an_export_applied_to_an_empty_installation_gives_the_same_export(fleet, command, vault, monkeypatch):
    with transaction.atomic():
        command("apply", EXAMPLE), fleet.scope("a.b", owners_to_resume=2, fencing="manual"), fleet.person("auditor")
        fleet.channel(HOOK), fleet.channel(HOOK, name='"é"'), fleet.channel(HOOK, name='"é"', step=2)
        assign_backend(actor=fleet.owner, backend="vault", scope="fleet")
        allow_destination(actor=fleet.owner, scope="fleet", address="127.0.0.1:9")
        schedule_drill(actor=fleet.owner, scope="fleet", kind="rehearsal", every_days=30)
        fleet.tripwire("usd", 0.25), fleet.tripwire("usd", 9), fleet.tripwire("actions", 5, kind="send", each="worker")
        labelled = add_scope_token(actor=fleet.owner, kind="join", scope="fleet", gated=True, labels={"team": "a"})[0]
        for ref, holder in (("a", {"token": labelled.pk}), ("b", {"worker": fleet.enrol("cron").pk})):
            attach_credential(actor=fleet.owner, backend="vault", ref=ref, **holder)
        exported = command("export")[1]
        assert command("apply", exported, "--prune", "--check")[0] == 0
        transaction.set_rollback(True)
    assert "s3cret" not in exported
    assert "Set the environment variable CHANNEL_FLEET_" in command("apply", exported)[1]
    for channel in tomllib.loads(exported)["scopes"]["fleet"]["channels"]:
        monkeypatch.setenv(channel["url_env"], HOOK)
    status, said = command("apply", exported, "--show-secrets")
    assert (status, ": fcj_" in said, ": fcw_" in said) == (0, True, True)
    assert command("export")[1] == exported


def test_a_changed_channel_keeps_its_signing_secret_and_a_changed_limit_replaces_the_old(fleet, command, monkeypatch):
    command("apply", EXAMPLE)
    before = Channel.objects.get()
    monkeypatch.setenv("ONCALL_URL", f"{HOOK}2")
    said = command("apply", EXAMPLE.replace("limit = 50", "limit = 70").replace("step = 1", "step = 2"))[1]
    assert (said.count("\n~ ") + said.startswith("~ "), [wire.limit for wire in live_tripwires()]) == (2, [70])
    after = Channel.objects.get()
    assert (after.pk, after.secret, after.url, after.step) == (before.pk, before.secret, f"{HOOK}2", 2)


def test_a_check_in_ci_needs_no_secrets(command, monkeypatch):
    monkeypatch.delenv("ONCALL_URL")
    assert "set ONCALL_URL" in command("apply", EXAMPLE, "--check")[1]
    monkeypatch.setenv("ONCALL_URL", HOOK), command("apply", EXAMPLE), monkeypatch.delenv("ONCALL_URL")
    status, said = command("apply", EXAMPLE, "--check")
    assert (status, "was not compared" in said) == (0, True)


def test_nothing_is_pruned_unless_asked_and_then_only_in_and_below_the_files_scopes(fleet, command):
    command("apply", EXAMPLE)
    bare, before = '[scopes."fleet:research-prod"]\nowners = ["ops-lead"]', head()
    status, said = command("apply", bare)
    assert (status, head(), "kept without --prune: scope fleet:research-prod/crawlers" in said) == (0, before, True)
    assert command("apply", bare, "--prune")[0] == 0
    scopes = tomllib.loads(command("export")[1])["scopes"]
    assert (scopes["fleet:research-prod"], "fleet/a" in scopes) == ({"owners": ["ops-lead"]}, True)
    assert "fleet:research-prod/crawlers" not in scopes


def test_a_file_never_removes_the_last_owner_or_a_role_from_single_sign_on(fleet, command):
    fleet.person("auditor", "fleet/b")
    grant_role(actor=fleet.owner, user="auditor", role="responder", scope="*", group="on-call")
    before = head()
    status, said = command("apply", '[scopes."*"]\nadmins = ["ops-lead"]', "--prune")
    assert (status, head(), "ops-lead is the last owner" in said) == (1, before, True)
    assert command("apply", '[scopes."*"]\nadmins = ["ops-lead"]\nowners = ["auditor"]', "--prune")[0] == 0
    assert {
        grant.role for grant in fleet.owner.user.grants.model.objects.filter(user__username="auditor", revoked_at=None)
    } == {"owner", "responder"}


@pytest.mark.parametrize("only", [None, {"tools": ["mail"]}])
def test_a_file_loosens_no_halt(fleet, command, only):
    command("apply", '[scopes."fleet/b"]\nowners_to_resume = 2')
    record = fleet.pause("fleet/b", only=only)
    assert "is halted" in command("apply", "[scopes.fleet]", "--prune")[1]
    assert "never pauses or resumes" in command("apply", '[scopes."fleet/b"]\nstate = "run"')[1]
    assert command("apply", '[scopes."fleet/b"]', "--prune")[0] == 0
    assert (fleet.resume("fleet/b", only=only).status, list(Record.objects.all())) == ("requested", [record])


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        (
            "ack_within_seconds",
            "ack_within_second",
            "prod\".ack_within_second: There is no such key. Did you mean 'ack_within_seconds'",
        ),
        ("[scopes.", "[scope.", "Did you mean 'scopes'"),
        ('["monitor"]', '["montior"]', "responders[1] (user): No user 'montior'. Did you mean 'monitor'"),
        ('["monitor"]', '"monitor"', "responders: Use a list"),
        ("= 120", '= "120"', "ack_within_seconds: Use a whole number"),
        ("= 120", "= 2026-01-01", "ack_within_seconds: Use a whole number"),
        ("= 120", "= 120 s", "line 4"),
        ("= 30", "= 1", 'crawlers" (lease_seconds): Use between 2'),
        ("= 50", "= nan", "limit: Use a number"),
        ('"usd"', '"dollars"', "tripwires[1] (measure): Use one of usd"),
        ("url_env", "url", "A URL is a secret"),
        ('"ONCALL_URL"', '"https://example.com/s3cret"', "url_env: Use a variable's name"),
        ('"ONCALL_URL"', '"UNSET_URL"', "Set the environment variable UNSET_URL"),
        (', url_env = "ONCALL_URL"', "", "channels[1]: It needs url_env"),
        ("step = 1 }", 'step = 1 }, { name = "on-call", url_env = "B" }', "in the list twice"),
        ("/crawlers", "/", "in the file twice"),
        ('"fleet:research-prod/crawlers"', "fleet.crawlers", "needs quotes"),
        ("/crawlers", "/cr awlers", "cannot be part of a scope's name"),
        (
            "lease_seconds = 30",
            'credentials = [{ backend = "vault", ref = "a", join_token = "x" }]',
            "needs one holder",
        ),
        ("lease_seconds = 30", 'credentials = [{ backend = "vault", ref = "zz", worker = "x" }]', "No credential 'zz'"),
    ],
)
def test_an_error_names_its_place_and_changes_nothing(command, vault, old, new, says):
    before = head()
    status, said = command("apply", EXAMPLE.replace(old, new))
    assert (status, says in said, "s3cret" in said, head()) == (1, True, False, before), said


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (EXAMPLE.encode("utf-16"), "Save it as UTF-8"),
        ("#" * 10**6, "Split it"),
        ("a = " + "[" * 10**5, "nested too deeply"),
    ],
    ids=["UTF-16", "long", "deep"],
)
def test_a_file_that_cannot_be_read_says_why(command, content, says):
    assert says in command("apply", content)[1]


def test_too_many_changes_are_refused_before_any_is_made(command):
    text = "".join(f"[scopes.s{number}]\n" for number in range(applying.MAX_CHANGES + 1))
    assert ("would hold up a stop" in command("apply", text)[1], live_scopes().count()) == (True, 5)


def test_an_admin_of_one_scope_applies_and_exports_only_that(fleet, command):
    command.remote.secret = fleet.secret_of(fleet.person("admin", "fleet/a"))
    assert tomllib.loads(command("export")[1]) == {"scopes": {"fleet/a": {"admins": ["admin"]}, "fleet/a/eu": {}}}
    assert command("apply", '[scopes."fleet/a/us/east"]\nauditors = ["ops-lead"]')[0] == 0
    for text in ('[scopes."fleet/b"]', 'users = ["new"]', '[scopes."fleet/a"]\ndestinations = ["127.0.0.1"]'):
        assert "may not administer" in command("apply", text)[1]
    channel = '[scopes."fleet/a"]\nchannels = [{ name = "a", url_env = "ONCALL_URL" }]'
    assert (command("apply", channel)[0], Channel.objects.count()) == (1, 0)


def test_a_change_made_while_a_file_was_being_checked_is_not_overwritten(fleet, command, monkeypatch):
    make = applying._make
    monkeypatch.setattr(applying, "_make", lambda *given, **options: (fleet.scope("new"), make(*given, **options)))
    assert "changed the settings meanwhile" in command("apply", EXAMPLE)[1]


KEYS = st.sampled_from([*File.__struct_fields__, *Scope.__struct_fields__, "name", "url_env", "kind", "limit", "fleet"])
VALUES = st.recursive(
    st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(st.characters()), KEYS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS | st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


def test_no_damage_to_a_file_gets_past_a_clear_answer(fleet, command, api):
    @examples(30, 600)
    @given(st.integers(0, len(EXAMPLE)), st.integers(0, 12), st.text(max_size=4) | KEYS, KEYS, VALUES)
    def damage(start, length, text, key, value):
        TALLY["settings files"] += 2
        before = head()
        assert command("apply", EXAMPLE[:start] + text + EXAMPLE[start + length :], "--check")[0] in (0, 1)
        body = {"file": {"scopes": {"fleet": {key: value}}}, "check": True}
        assert (api("POST", "/settings", command.remote.secret, body).status_code in (200, 400, 409), head()) == (
            True,
            before,
        )

    damage()
