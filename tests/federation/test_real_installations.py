"""Real servers that follow each other, and real workers below them."""

import os
import sqlite3
import subprocess
import sys
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from subprocess import PIPE

import httpx
import psycopg
import pytest

from fleetcontrol.federation.upstreams import add_upstream
from fleetcontrol.validation.refusals import Invalid
from tests.guard.integrations.relay import Relay
from tests.installation import Installation
from tests.needs import eventually


@pytest.fixture(scope="module")
def chain(shared_server, tmp_path_factory):
    """Three installations, of which the last has two server processes."""
    others = [Installation(tmp_path_factory.mktemp("chain"), arguments=("--workers", count)) for count in "12"]
    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            list(pool.map(stack.enter_context, others))
        yield shared_server, *others


def follow(below, scope, above, their_scope, url=None):
    body = {"scope": scope, "url": url or above.url, "token": above.join_token(their_scope), "worker_id": "them"}
    return below.call("POST", "/upstreams", json=body)


def mirrored(server, scope):
    """Each record from a link: its state, and the upstream epoch that it names."""
    records = [each for each in server.get("/epochs", scope=scope)["results"] if each["source"] != "local"]
    return [(each["state"], each["authority_ref"].partition("/epochs/")[2]) for each in records]


def named(*records):
    return [(record["state"], str(record["stop_epoch"])) for record in records]


def claim(server, scope):
    """The verdict on the one installation in this scope, and its counts."""
    (row,) = [row for row in server.reconciliation(scope)["results"] if row["worker_id"] == "them"]
    counts = (row["ack"] and row["ack"]["counts"]) or {}
    return row["verdict"], {verdict: count for verdict, count in counts.items() if count}


def actions(server, scope):
    return [entry["action"] for entry in server.get("/audit", scope=scope, limit=1000)["results"]]


def test_a_grandchild_that_ignores_a_stop_keeps_the_top_from_an_all_clear(chain, spawn):
    top, below, _ = chain
    theirs, ours = top.scope(), below.scope()
    assert follow(below, ours, top, theirs).status_code == 201
    source = """
        name = os.environ["FLEETCONTROL_WORKER_ID"]
        guard = Guard()
        guard.wait_until_running()
        if name == "grandchild":
            with guard.action("send"):
                say("acting")
                sys.stdin.readline()
        else:
            env = guard.child_env("child" if name == "parent" else "grandchild")
            subprocess.Popen([sys.executable, __file__], env=env)
        time.sleep(600)
    """
    family = spawn(below.url, below.join_token(ours), source, worker_id="parent")
    assert family.read() == "acting"
    top.publish(theirs, "stop")
    eventually(lambda: claim(top, theirs) == ("draining", {"claimed": 2, "draining": 1}))
    assert top.reconciliation(theirs)["unaccounted"] == 1
    tree = below.get("/tree", scope=ours)["results"]
    assert [(row["worker_id"], row["verdict"], row["unaccounted_below"]) for row in tree] == [
        ("parent", "claimed", 1),
        ("child", "claimed", 1),
        ("grandchild", "draining", 0),
    ]
    family.process.stdin.write(b"\n")
    eventually(lambda: claim(top, theirs) == ("claimed", {"claimed": 3}))


def test_a_pause_crosses_three_installations_the_counts_come_back_and_no_link_may_close_the_loop(chain, spawn):
    top, middle, bottom = chain
    first, second, third = (server.scope() for server in chain)
    assert follow(middle, second, top, first).status_code == follow(bottom, third, middle, second).status_code == 201
    worker = spawn(bottom.url, bottom.join_token(third))
    assert worker.ask() == "acted"
    top.publish(first)
    eventually(lambda: claim(top, first) == claim(middle, second) == ("claimed", {"claimed": 1}))
    assert worker.ask() == "Paused"
    bottom.enrol(third, "silent")
    eventually(lambda: claim(top, first) == ("draining", {"draining": 1}))
    assert claim(middle, second) == ("draining", {"claimed": 1, "waiting": 1})
    top.resume(first)
    eventually(lambda: worker.ask() == "acted")
    assert [state for state, _ in mirrored(bottom, third)] == ["pause", "run"]

    for above, scope in ((top, first), (middle, second), (bottom, bottom.scope(f"{third}/lower"))):
        rows = len(above.reconciliation(scope)["results"])
        refused = follow(top, first, above, scope)
        assert (refused.status_code, "loop" in refused.json()["detail"]) == (409, True)
        assert len(above.reconciliation(scope)["results"]) == rows
    assert follow(top, top.scope(), bottom, third).status_code == 201


def test_a_loop_that_slips_past_the_refusal_loses_its_newest_link(chain):
    top, middle, bottom = chain
    first, second, third = (server.scope() for server in chain)
    # Bottom up, so that the bottom has not yet heard of the top when it is asked.
    links = [(bottom, third, middle, second), (middle, second, top, first), (top, first, bottom, third)]
    assert [follow(*link).status_code for link in links] in ([201, 201, 201], [201, 201, 409])
    eventually(
        lambda: [len(server.get("/upstreams", scope=scope)["results"]) for server, scope, *_ in links] == [1, 1, 0]
    )


def test_a_link_cut_during_a_halt_and_healed_later_loses_and_repeats_nothing(chain):
    top, below, _ = chain
    theirs, ours = top.scope(), below.scope(lease_seconds=3)
    worker = below.enrol(ours)
    paused = top.publish(theirs)
    with closing(Relay(top.port)) as cable:
        link = follow(below, ours, top, theirs, cable.url).json()["id"]
        eventually(lambda: claim(top, theirs) == ("draining", {"waiting": 1}))
        cable.cut()
        stopped = top.publish(theirs, "stop")
        eventually(lambda: below.get(f"/upstreams/{link}")["status"] == "unreachable")
        assert (mirrored(below, ours), claim(top, theirs)[0]) == (named(paused), "waiting")
        below.post(f"/workers/{worker['id']}/attest", reason="seen to stop")
        cable.mend()
        eventually(lambda: claim(top, theirs) == ("claimed", {"attested": 1}))
        assert mirrored(below, ours) == named(paused, stopped)

        assert below.call("DELETE", f"/upstreams/{link}").status_code == 204
        eventually(lambda: "worker.unlinked" in actions(top, theirs))
        assert (claim(top, theirs)[0], "upstream.ended" in actions(below, ours)) == ("draining", True)
        top.resume(theirs)
        eventually(lambda: below.get(f"/upstreams/{link}")["status"] == "ended")
    assert (top.reconciliation(theirs)["results"], below.reconciliation(ours)["state"]) == ([], "stop")


def lock_for_writing(server):
    """Returns the connection that holds the lock."""
    if url := server.env.get("DATABASE_URL"):
        (holder := psycopg.connect(url)).execute("SELECT 1 FROM fleetcontrol_head FOR UPDATE")
    else:
        (path,) = (server.folder / "data").glob("*.sqlite3")
        (holder := sqlite3.connect(path, timeout=30, check_same_thread=False)).execute("BEGIN IMMEDIATE")
    return holder


def connected(server, url):
    port = int(url.rpartition(":")[2])
    return [each for each in server.processes() if any(c.raddr[1:2] == (port,) for c in each.net_connections())]


def test_a_crash_between_reading_a_record_and_publishing_it_ends_in_a_take_over_and_exactly_one_local_record(chain):
    top, _, below = chain
    theirs, ours = top.scope(), below.scope(lease_seconds=600)
    locks, read = [], threading.Event()

    def block_the_publishing(data):
        if b"the last thing read" in data and not locks:
            locks.append(lock_for_writing(below))
            read.set()

    def is_published():
        # The call may go to the process that is dying.
        with suppress(httpx.TransportError):
            return mirrored(below, ours)

    with closing(Relay(top.port, overhear=block_the_publishing)) as cable:
        follow(below, ours, top, theirs, cable.url)
        eventually(lambda: top.reconciliation(theirs)["results"][0]["ack"])
        (follower,) = eventually(lambda: connected(below, cable.url))
        paused = top.publish(theirs, reason="the last thing read")
        assert read.wait(30)
        time.sleep(0.3)  # For the answer to arrive. The follower then waits for the lock.
        assert mirrored(below, ours) == []
        follower.kill()
        locks[0].close()
        eventually(is_published)
        resumed = top.resume(theirs)
        eventually(lambda: below.reconciliation(ours)["state"] == "run")
    assert mirrored(below, ours) == named(paused, resumed)
    assert len(top.reconciliation(theirs)["results"]) == 1
    assert "fcj_" not in below.log.read_text()


def test_a_link_with_release_0_1_0_works_both_ways_while_agents_are_held(shared_server, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "released-0.1.0-source.tar.xz") as source:
        source.extractall(tmp_path / "source", filter="data")
    release = {"PYTHONPATH": str(tmp_path / "source"), "PYTHONSAFEPATH": "1"}
    old, new = Installation(tmp_path / "old", env=release, empty=True, sqlite=True), shared_server
    assert old.command("user", "add", "them", "--admin").returncode == 0
    old.token = old.command("token", "add", "--user", "them").stdout.strip()
    with old:
        top, middle, bottom = old.scope(), new.scope(), old.scope()
        assert "held" not in old.reconciliation(top)["counts"]
        assert follow(new, middle, old, top).status_code == 201
        gateway = new.post("/workers", new.post("/tokens", kind="gateway", scope=middle)["token"], worker_id="gateway")
        agent = new.post("/tokens", kind="agent", scope=middle, worker_id="agent")["worker"]
        old.publish(top)
        epoch = eventually(lambda: new.reconciliation(middle)["stop_epoch"])
        said = {"enforced_epoch": epoch, "agents": [{"id": agent, "enforced_epoch": epoch, "open": 0}]}
        new.post("/gateway/acks", gateway["token"], instance="a", seq=1, believes_stopped=True, **said)
        assert new.verdicts(middle)["agent"] == "held"
        eventually(lambda: claim(old, top) == ("claimed", {"claimed": 2}))

        worker, above = old.enrol(bottom), new.scope()
        assert follow(old, bottom, new, above).status_code == 201
        new.publish(above)
        epoch = eventually(lambda: old.reconciliation(bottom)["stop_epoch"])
        old.post("/acks", worker["token"], worker_id="worker", enforced_epoch=epoch, believes_stopped=True)
        eventually(lambda: claim(new, above) == ("claimed", {"claimed": 1}))

        for server, guards_release in (old, {}), (new, release):
            a_stop_cuts_a_task_short(server, guards_release)


CUT_SHORT = """
import sys
from fleetcontrol.guard import Guard

def work(task):
    with task.action("send", "the refund"):
        guard.child_env("child")
        print(flush=True)
        sys.stdin.readline()
    guard.check("send")

with Guard() as guard:
    guard.task("ticket 7").run(work)
"""


def a_stop_cuts_a_task_short(server, guards_release):
    """With a guard and a server of different releases."""
    scope = server.scope()
    settings = {"URL": server.url, "TOKEN": server.join_token(scope), "WORKER_ID": "worker", "POD_UID": "a-pod"}
    env = os.environ | guards_release | {f"FLEETCONTROL_{name}": value for name, value in settings.items()}
    with subprocess.Popen([sys.executable, "-c", CUT_SHORT], env=env, stdin=PIPE, stdout=PIPE) as program:
        program.stdout.readline()
        server.publish(scope, "stop")
        eventually(lambda: server.verdicts(scope)["worker"] == "draining")
    [row] = [each for each in server.reconciliation(scope)["results"] if each["worker_id"] == "worker"]
    assert (program.returncode, row["verdict"], bool(row["signed_off_at"])) == (0, "claimed", True)
    told = [each for ack in server.get(f"/workers/{row['id']}/acks")["results"] for each in ack["outcomes"] or ()]
    assert [(each["task"], each["outcome"]) for each in told] == [("ticket 7", "failed")]
    if guards_release:
        assert [each["effect"] for each in server.get("/interruptions", scope=scope)["results"]] == ["unknown"]


def test_the_address_of_a_page_of_a_board_is_blamed_and_not_the_token(fleet, shared_server):
    scope = shared_server.scope()
    given = {"scope": "fleet", "token": shared_server.join_token(scope), "worker_id": "us"}
    with pytest.raises(Invalid, match="of no other page") as refused:
        add_upstream(actor=fleet.owner, url=f"{shared_server.url}/scopes/{scope}", **given)
    assert refused.value.field == "url"
