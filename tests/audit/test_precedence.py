import pytest

from fleetcontrol.audit.precedence import deciding, giving_way, note_reading, note_spreading
from fleetcontrol.audit.writing import write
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
