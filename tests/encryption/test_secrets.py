from contextlib import closing, contextmanager
from io import StringIO

import pytest
from django.contrib.sessions.models import Session
from django.core.management import CommandError, call_command

from fleetcontrol.drills.readiness import check_readiness
from fleetcontrol.encryption import keys, rekeying
from fleetcontrol.encryption.fields import is_readable, read
from fleetcontrol.federation.botnet_topics import post_to_topics
from fleetcontrol.federation.following import Follower, hold_links
from fleetcontrol.federation.mirroring import pause_unheard
from fleetcontrol.fencing.applying import FENCES
from fleetcontrol.fencing.fences import lift_worker
from fleetcontrol.logins.totp import disable_totp, enable_totp, try_code
from fleetcontrol.models import Channel, Delivery, Entry, Target, Upstream
from fleetcontrol.notifications.channels import remove_channel
from fleetcontrol.notifications.deliveries import DELIVERIES
from fleetcontrol.notifications.recipients import Directory
from fleetcontrol.reports.verify_database import verify
from fleetcontrol.scopes.actors import COMMAND_LINE
from fleetcontrol.scopes.authority import Authority
from fleetcontrol.scopes.people import change_email
from fleetcontrol.settings.environment import read_or_create_secret_key, write_keys
from fleetcontrol.sweep.unreadable import KeyWatch, report
from fleetcontrol.validation.refusals import Conflict, Invalid
from tests.board.conftest import board  # noqa: F401
from tests.board.reading import url, words
from tests.client import Client
from tests.encryption.dumps import dump
from tests.jobs import claim_ready, run_on_this_thread, run_until_done
from tests.logins.authenticator import SECRET, Code


@pytest.fixture(autouse=True)
def _data_folder(settings, tmp_path, monkeypatch):
    settings.KEY_FILE, settings.OLD_KEYS_FILE = tmp_path / "secret-key", tmp_path / "old-secret-keys"
    settings.SECRET_KEY = read_or_create_secret_key(settings.KEY_FILE)
    monkeypatch.setattr("fleetcontrol.management.database.migrate", lambda: None)
    monkeypatch.setattr(rekeying, "PATIENCE_SECONDS", 0)


@pytest.fixture
def restarted(settings):
    """`with restarted(key):` is the server started with only that key."""

    @contextmanager
    def restarted(key="another key"):
        before = settings.KEY_FILE.read_text()
        settings.SECRET_KEY = key
        write_keys(settings.KEY_FILE, [key])
        yield
        settings.SECRET_KEY = before
        write_keys(settings.KEY_FILE, [before])

    return restarted


@pytest.fixture
def another_process(monkeypatch, clock):
    """Call it to have a second process run, with the keys that are in force just then."""

    def run():
        monkeypatch.setattr(keys, "_started_at", keys.timezone.now())
        clock.shift(1)
        with monkeypatch.context() as other:
            other.setattr(keys, "_name", lambda: "the other")
            keys.note_keys()

    return run


@pytest.fixture
def secrets(fleet, receiver, upstream, vault, clock):
    """One of each kind is stored. The last is a recovery code."""
    channel, link = fleet.channel(receiver.url(), name="on call"), fleet.follow(upstream, "fleet/b")
    fleet.fenced = fleet.enrol()
    fleet.fence(fleet.fenced)
    codes = enable_totp(actor=fleet.owner, secret=SECRET, code=str(Code()))
    return [channel.url, channel.secret, link.join_token, link.row_token, link.instance, '"off"', SECRET, *codes]


def stored():
    columns = rekeying.columns()
    return [
        value.stored for rows, column in columns for value in rows.values_list(column, flat=True) if value is not None
    ]


def command(action):
    call_command("secrets", action, stdout=(output := StringIO()))
    return output.getvalue()


def hear():
    for link in hold_links("a server").values():
        follower = Follower(link)
        with closing(follower.wires[0]), closing(follower.wires[1]):
            follower.listen()


def test_a_dump_holds_no_secret_and_nothing_in_it_is_a_login(secrets, board, settings):  # noqa: F811
    cookie, copied = board().cookies[settings.SESSION_COOKIE_NAME].value, dump()
    assert [each for each in (*secrets, cookie) if each in copied] == []
    for value, status in ((cookie, 200), (Session.objects.get().pk, 302)):
        (browser := Client()).cookies[settings.SESSION_COOKIE_NAME] = value
        assert browser.get("/").status_code == status


def test_with_the_wrong_key_a_stop_goes_out_and_the_right_one_brings_everything_back(
    secrets, fleet, restarted, receiver, vault, clock, api
):
    fleet.channel(f"botnet+http://token@127.0.0.1:{receiver.port}/api/forum/topics/1")
    before, worker = stored(), fleet.enrol("new", "fleet/a")
    with restarted():
        fleet.stop("fleet/a")
        assert api("GET", "/feed", worker.secret).json()["state"] == "stop"
        assert api("GET", "/gate", worker.secret).status_code == 403
        lift_worker(actor=fleet.owner, worker=fleet.fenced.pk, reason="mended")
        run_on_this_thread(FENCES)
        clock.shift(61)
        hear()
        pause_unheard(), post_to_topics(), run_until_done(DELIVERIES)
        assert (fleet.standing("fleet/b").state, vault.off, dict(receiver.received)) == ("pause", {"a"}, {})
        assert "cannot be read" in Delivery.objects.first().error
        with pytest.raises(Conflict, match="reset-totp ops-lead"):
            try_code(fleet.owner.user, secrets[-1], "")
        assert verify(Authority(fleet.owner)).intact
        rekeying.encrypt_the_plain()
        assert stored() == before
    clock.shift(300)
    hear()
    run_on_this_thread(FENCES)
    fleet.sweep()
    assert (fleet.standing("fleet/b").state, vault.off, report()) == ("run", set(), [])
    assert "epoch.published" in receiver.events()
    assert receiver.received["api/forum/topics/1/messages"]
    assert try_code(fleet.owner.user, secrets[-1], "")


def test_the_board_readiness_the_log_and_the_command_say_what_cannot_be_read(secrets, fleet, restarted, board, caplog):  # noqa: F811
    assert "cannot be read" not in words(board().get("/"))
    fleet.scope("other")
    outsider = fleet.person("admin", "other")
    with restarted():
        KeyWatch().attend()
        with pytest.raises(CommandError) as checked:
            command("check")
        (found,) = [each for each in check_readiness(actor=fleet.owner, scope="*").checks if each["name"] == "secrets"]
        for said in (words(board().get(url("channels"))), caplog.text, str(checked.value), str(found)):
            for expected in ("on call", "fleet/b to 127.0.0.1", "vault a", "ops-lead", "Add each again", "key back"):
                assert expected in said
        assert "cannot be read" not in words(board(outsider).get("/"))


def test_with_the_key_lost_for_good_each_secret_can_be_entered_again(secrets, fleet, restarted, upstream, clock, vault):
    link = Upstream.objects.get()
    with restarted():
        clock.shift(61)
        pause_unheard()
        assert fleet.standing("fleet/b").state == "pause"
        assert fleet.follow(upstream, "fleet/b").pk == link.pk
        assert fleet.standing("fleet/b").state == "run"
        remove_channel(actor=fleet.owner, channel_id=Channel.objects.get().pk)
        fleet.channel(secrets[0])
        disable_totp(actor=COMMAND_LINE, username="ops-lead")
        assert "vault a" in command("forget-fences")
        lift_worker(actor=fleet.owner, worker=fleet.fenced.pk, reason="mended")
        run_on_this_thread(FENCES)
        assert (Target.objects.get().step, vault.off, report()) == ("open", {"a"}, [])
        assert verify(Authority(fleet.owner)).intact


def test_a_link_is_not_entered_again_with_a_token_of_another_scope(fleet, upstream, restarted, monkeypatch):
    upstream.publish("stop")
    fleet.follow(upstream)
    upstream.publish("run")
    monkeypatch.setattr("tests.services.upstream.SCOPE", "theirs:other")
    with restarted(), pytest.raises(Invalid, match="join token of 'theirs:prod'"):
        fleet.follow(upstream)


def test_owners_get_mail_while_no_channel_can_be_read_and_a_pager_still_gets_no_news(fleet, restarted, settings):
    settings.EMAIL_URL = "smtp://127.0.0.1"
    change_email(actor=fleet.owner, username="ops-lead", email="lead@example.com")
    fleet.channel("opsgenie://key", name="pager")
    assert [each.label for each in Directory().of("fleet")] == ["pager"]
    with restarted():
        assert [each.label for each in Directory().of("fleet")] == ["pager", "ops-lead by e-mail"]
        assert [each.label for each in Directory().of("fleet", "news")] == ["ops-lead by e-mail"]


def test_a_process_with_another_key_stores_nothing_and_leaves_the_work_to_the_others_but_still_fences(
    secrets, fleet, restarted, another_process, clock, vault, caplog
):
    another_process()
    with restarted():
        with pytest.raises(Conflict, match="same FLEETCONTROL_SECRET_KEY"):
            fleet.channel(secrets[0])
        fleet.stop()
        assert (Delivery.objects.exists(), claim_ready(DELIVERIES), hold_links("this one")) == (True, [], {})
        fleet.fence(fleet.enrol("another"), "b")
        assert "b" in vault.off
        assert "all the same" in caplog.text
        assert "differs from that of the other" in report()[0]
        clock.shift(11)
        fleet.channel(secrets[0])


def test_a_rekey_that_is_killed_half_way_loses_nothing_and_a_second_leaves_nothing_to_the_old_key(
    secrets, fleet, settings, restarted, monkeypatch
):
    old, texts, encrypt = settings.SECRET_KEY, [read(each) for each in stored()], rekeying.encrypt
    turns = [1, 2, 3]
    with monkeypatch.context() as dying:
        dying.setattr(rekeying, "encrypt", lambda *given: (turns.pop(), encrypt(*given))[1])
        with pytest.raises(IndexError):
            command("rekey")
    assert len({each.split("$")[1] for each in stored()}) == 2
    assert [read(each) for each in stored()] == texts
    assert f"Encrypted {len(texts)} secret" in command("rekey")
    assert old in settings.OLD_KEYS_FILE.read_text().split()
    settings.OLD_KEYS_FILE.unlink()
    with restarted(settings.KEY_FILE.read_text()):
        assert [read(each) for each in stored()] == texts
    with restarted(old):
        assert {read(each) for each in stored()} == {""}
    assert Entry.objects.filter(action="secrets.rekeyed").count() == 1
    assert verify(Authority(fleet.owner)).intact


def test_a_new_key_is_not_used_until_every_running_process_has_it(secrets, fleet, settings, another_process):
    another_process()
    old, old_id = settings.SECRET_KEY, keys.key_from(settings.SECRET_KEY).id
    with pytest.raises(CommandError, match="not that of the other"):
        command("rekey")
    assert settings.KEY_FILE.read_text() == old
    settings.KEY_FILE.unlink(), settings.OLD_KEYS_FILE.unlink()
    settings.GIVEN_KEY = settings.SECRET_KEY = "a new key"
    settings.GIVEN_OLD_KEY = old
    fleet.channel(secrets[0])
    with pytest.raises(CommandError, match="not that of the other"):
        command("rekey")
    assert {each.split("$")[1] for each in stored()} == {old_id}
    another_process()
    command("rekey")
    assert f"old key {old_id}: 0" in command("check")


@pytest.mark.parametrize("saved", [b"the key\r\n", b"\xef\xbb\xbfthe key", b" the key \n\n"])
def test_a_key_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    (path := tmp_path / "copied").write_bytes(saved)
    assert read_or_create_secret_key(path) == "the key"


def test_a_damaged_value_is_unreadable_and_an_emptied_key_file_stops_no_start(secrets, tmp_path):
    whole = stored()[0]
    assert not any(is_readable(read(each)) for each in (whole[:-9], whole[:12], f"{whole[:30]}é{whole[40:]}"))
    (path := tmp_path / "emptied").touch()
    assert len(read_or_create_secret_key(path)) > 50


def test_a_key_file_that_cannot_be_read_holds_up_no_stop_and_is_never_replaced(secrets, fleet, settings, restarted):
    settings.OLD_KEYS_FILE.mkdir()
    with restarted():
        assert fleet.stop().state == "stop"
        with pytest.raises(CommandError, match="Cannot change the key"):
            command("rekey")
        assert settings.KEY_FILE.read_text() == settings.SECRET_KEY
