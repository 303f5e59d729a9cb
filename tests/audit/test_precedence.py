import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from django.db import connection

from fleetcontrol.audit.precedence import deciding, giving_way, note_reading, note_spreading
from fleetcontrol.audit.writing import write
from fleetcontrol.notifications.recipients import Directory
from fleetcontrol.verdicts.tally import roster_under


def test_a_reader_waits_while_a_record_spreads_and_no_longer(committed_fleet, waits):
    note_spreading(0.3)
    roster_under("*")
    assert not waits
    with giving_way():
        roster_under("*")
    assert sum(waits) == pytest.approx(0.3, abs=0.02)


def test_evidence_does_not_wait_for_the_claims_that_it_may_contradict(committed_fleet, waits):
    note_spreading(5)
    with giving_way(to_workers=0):
        roster_under("*")
    assert not waits


def test_no_stream_of_decisions_keeps_a_reader_waiting_for_over_a_second_in_all(committed_fleet, waits):
    with deciding(), giving_way():
        for _ in range(5):
            roster_under("*")
    assert sum(waits) == pytest.approx(1, abs=0.02)


def test_a_write_never_waits_for_the_decision_that_needs_its_lock(committed_fleet, waits):
    with deciding(), giving_way(), write():
        committed_fleet.pause()
    assert not waits


def test_a_reader_waits_once_the_event_loop_has_fallen_behind(committed_fleet, waits):
    note_reading(has_caught_up=False)
    with giving_way():
        roster_under("*")
        assert not waits
        waits.append(0.1)
        roster_under("*")
    assert sum(waits) == pytest.approx(1.1, abs=0.02)


def test_a_page_that_is_held_up_in_a_query_holds_up_no_stop(committed_fleet):
    def hold_up(execute, *query):
        has_begun.set()
        assert is_published.wait(20)
        return execute(*query)

    def page():
        with closing(connection), connection.execute_wrapper(hold_up):
            return Directory().of("fleet")

    has_begun, is_published = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        shown = pool.submit(page)
        assert has_begun.wait(20)
        committed_fleet.stop()
        is_published.set()
        assert shown.result() == []
