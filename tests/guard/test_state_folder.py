import errno
import json
import os
import shutil
import stat

import pytest

from fleetcontrol.guard import OutOfContact, Paused
from tests.guard.scripted_server import Reply
from tests.needs import eventually


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "state"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_restart_takes_up_its_row_and_counts_on_from_its_seq(feed, connect, folder):
    feed.publish("pause")
    for _ in range(2):
        connect(state_dir=folder).close()
    (row,) = feed.rows
    assert [ack["seq"] for ack in row.acks] == [1, 2]
    assert [request.query["after"] for request in feed.seen("feed") if request.query["wait"] == "0"] == ["0", "1"]


def test_the_folder_is_private_and_logs_each_halt(feed, connect, folder, caplog):
    guard = connect(state_dir=folder)
    with guard.action("send", "a reply"):
        feed.publish("pause")
        eventually(lambda: "a reply" in caplog.text)
    guard.close()
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.iterdir()]}
    assert modes == {"state": 0o700, "lock": 0o600, "state.json": 0o600, "stop-log.jsonl": 0o600}
    lines = [json.loads(line) for line in (folder / "stop-log.jsonl").read_text().splitlines()]
    (pause,) = (line for line in lines if line["event"] == "pause")
    assert (pause["epoch"], pause["reason"], pause["in_flight"]) == (1, "reason 1", ["send: a reply"])
    assert lines[-1]["event"] == "signed_off"
    assert feed.rows[0].acks[-1]["stop_log_ref"].endswith(f":{folder}/stop-log.jsonl")
    assert b"fcj_" not in b"".join(contents(folder).values())


def test_the_stop_log_is_bounded(feed, connect, folder, monkeypatch):
    monkeypatch.setattr("fleetcontrol.guard.state_folder.LARGEST_LOG", 200)
    guard = connect(state_dir=folder)
    for _ in range(8):
        feed.publish("pause")
        eventually(lambda: guard.epoch == feed.epoch)
    guard.close()
    sizes = [path.stat().st_size for path in folder.glob("stop-log*")]
    assert len(sizes) == 2
    assert max(sizes) < 400


def test_a_guard_that_cannot_lock_the_folder_is_a_new_worker_and_writes_nothing(feed, connect, folder):
    connect(state_dir=folder)
    eventually(lambda: len(feed.seen("feed")) == 2)
    before = contents(folder)
    connect(state_dir=folder).close()
    assert [row.standing for row in feed.rows] == ["on", "signed off"]
    assert contents(folder) == before


def test_a_copy_of_the_folder_is_a_new_worker(feed, connect, folder, tmp_path):
    connect(state_dir=folder)
    eventually(lambda: len(feed.seen("feed")) == 2)
    connect(state_dir=shutil.copytree(folder, tmp_path / "copy"))
    assert len(feed.rows) == 2


@pytest.mark.parametrize("change", [{"worker_id": "other"}, {"token": "fcj_other"}], ids=["worker id", "token"])
def test_another_worker_gets_the_folders_epoch_but_not_its_row(feed, connect, folder, change):
    feed.join_tokens.add("fcj_other")
    feed.publish("pause", 5)
    connect(state_dir=folder).close()
    feed.publish("run", 4)
    guard = connect(heard=False, state_dir=folder, **change)
    eventually(lambda: "behind" in guard._admission.trouble)
    assert (guard.state, guard.epoch, len(feed.rows)) == ("out_of_contact", 5, 2)


@pytest.mark.parametrize("other", ["server", "scope"])
def test_nothing_stored_is_used_for_another_server_or_scope(feed, connect, folder, other):
    feed.publish("pause", 5)
    connect(state_dir=folder).close()
    feed.publish("run", 1)
    if other == "scope":
        feed.scope = "fleet:other"
    guard = connect(state_dir=folder, **({"scope": feed.scope} if other == "scope" else {"url": f"{feed.url}/other"}))
    assert (guard.state, guard.epoch, len(feed.rows)) == ("run", 1, 2)


def test_a_restart_does_not_let_a_reused_epoch_number_loosen_a_halt(feed, connect, folder, impatient):
    feed.publish("pause", 5)
    connect(state_dir=folder).close()
    feed.publish("run", 5)
    guard = connect(heard=False, state_dir=folder)
    eventually(lambda: "was a pause" in guard._admission.trouble)
    with pytest.raises(OutOfContact):
        guard.check("claim")


def test_garbage_in_the_folder_admits_nothing_and_does_not_keep_the_worker_out(feed, connect, folder):
    connect(state_dir=folder).close()
    path = folder / "state.json"
    good = json.loads(path.read_text())
    damage = [{"epoch": 10**30}, {"epoch": "1"}, {"state": []}, {"token": "a\nb"}, {"next_instance": 1, "token": 1}]
    for content in [b"\xff\0", b"[" * 100_000, b"null", *(json.dumps(good | change).encode() for change in damage)]:
        path.write_bytes(content)
        feed.script("feed", Reply(503))
        with connect(heard=False, state_dir=folder) as guard:
            assert guard.state == "out_of_contact"
            feed.script("feed", None)
            assert guard.wait_until_running(timeout=30), content


def test_an_emptied_state_file_is_not_forgotten_in_silence(connect, folder, caplog):
    connect(state_dir=folder).close()
    assert "damaged" not in caplog.text
    (folder / "state.json").write_bytes(b"")
    connect(state_dir=folder).close()
    assert "damaged" in caplog.text


def test_pipes_in_place_of_files_do_not_hang(connect, folder):
    folder.mkdir()
    for name in ("state.json", "stop-log.jsonl"):
        os.mkfifo(folder / name)
    assert connect(state_dir=folder).state == "run"


def test_a_folder_of_a_newer_format_is_left_alone(connect, folder):
    folder.mkdir()
    (folder / "state.json").write_text('{"format": 2}')
    connect(state_dir=folder).close()
    assert contents(folder) == {"state.json": b'{"format": 2}', "lock": b""}


@pytest.mark.parametrize("disk", ["full", "unusable"])
def test_a_failing_disk_does_not_keep_a_guard_from_halting_and_acknowledging(
    feed, connect, folder, monkeypatch, caplog, disk
):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if disk == "unusable":
        folder.write_text("a file")
    guard = connect(state_dir=folder)
    monkeypatch.setattr("fleetcontrol.guard.state_folder._private", full)
    feed.publish("pause")
    eventually(lambda: feed.rows[0].claim == (1, True))
    with pytest.raises(Paused):
        guard.check("claim")
    guard.close()
    assert caplog.text.count("Cannot use the state folder") == 1
