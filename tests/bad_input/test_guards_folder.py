"""A guard that starts on a state folder in any condition."""

import json
import os
import shutil
import socket
import tracemalloc
from contextlib import chdir

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetcontrol.guard import Guard
from tests.bad_input import values
from tests.bad_input.depth import ALL, TALLY, examples, some
from tests.guard.conftest import clean_process, feed  # noqa: F401
from tests.guard.scripted_server import JOIN_TOKEN, Reply
from tests.needs import eventually

FILES = ("state.json", "state.json.new", "lock", "stop-log.jsonl", "stop-log.jsonl.1")
PAUSED_AT, STOPPED_AT = 5, 2**53 - 1


def _sparse(path):
    with path.open("wb") as file:
        file.truncate(2**33)


def _socket(path):
    with chdir(path.parent), socket.socket(socket.AF_UNIX) as bound:
        bound.bind(path.name)


IN_ITS_PLACE = {
    "nothing": lambda path: None,
    "an empty file": lambda path: path.touch(),
    "8 GB": _sparse,
    "a folder": lambda path: (path / "inner").mkdir(parents=True),
    "a pipe": os.mkfifo,
    "a socket": _socket,
    "a link to itself": lambda path: path.symlink_to(path),
    "a link to another file": lambda path: path.symlink_to(path.parent.parent / "other"),
}


class Folder:
    """One that a paused worker has left. Its lock file stays, since a copy's would make it another worker's."""

    def __init__(self, path, server):
        self.path, self.server = path, server
        server.publish("pause", PAUSED_AT)
        with self._guard() as guard:
            eventually(lambda: guard.state == "pause")
        self.good = (path / "state.json").read_bytes()

    def _guard(self):
        return Guard(self.server.url, JOIN_TOKEN, worker_id="w", state_dir=self.path)

    def restart(self):
        """With no feed it admits nothing. With one, it hears a stop and acknowledges it."""
        TALLY["guard: state folders"] += 1
        self.server.requests.clear()
        self.server.script("feed", Reply(503))
        with self._guard() as guard:
            eventually(lambda: self.server.seen("feed"))
            assert guard.state == "out_of_contact"
            self.server.publish("stop", STOPPED_AT)
            self.server.script("feed", None)
            eventually(lambda: any(ack.body["believes_stopped"] for ack in self.server.seen("acks")))
            assert guard.state == "stop"
        # The real server refuses these, so the worker would be kept out until someone removed its folder.
        assert all(len(request.body["instance"]) <= 200 for request in self.server.seen("workers"))
        assert all(int(request.query["after"]) < 2**53 for request in self.server.seen("feed"))


@pytest.fixture
def folder(tmp_path, feed, clean_process, caplog):  # noqa: F811
    yield Folder(tmp_path / "state", feed)
    assert not [record for record in caplog.get_records("call") if record.exc_info]


def test_whatever_the_state_file_holds(folder):
    altered = values.altered(json.loads(folder.good)).map(lambda stored: json.dumps(stored).encode())

    @examples(15, 300)
    @given(altered | values.damaged(folder.good) | st.binary(), st.binary())
    def check(state, log):
        (folder.path / "state.json").write_bytes(state)
        (folder.path / "stop-log.jsonl").write_bytes(log)
        folder.restart()

    check()


@pytest.mark.parametrize(
    "change", [{"instance": "x" * 201}, {"token": 0, "next_instance": "x" * 201}, {"epoch": 2**53}]
)
def test_a_stored_value_that_the_server_would_refuse_is_dropped(folder, change):
    (folder.path / "state.json").write_text(json.dumps(json.loads(folder.good) | change))
    folder.restart()


@pytest.mark.parametrize("name", FILES)
def test_whatever_stands_in_a_files_place(folder, name):
    path, other = folder.path / name, folder.path.parent / "other"
    other.write_text("not the guard's")
    tracemalloc.start()
    try:
        for make in IN_ITS_PLACE.values() if name == "state.json" else some(IN_ITS_PLACE.values(), 2, ALL, name):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            make(path)
            folder.restart()
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()
    assert other.read_text() == "not the guard's"
