from concurrent.futures import ThreadPoolExecutor

from django.db import connection, connections

from fleetcontrol.audit.listeners import wait_for_other_processes


def test_postgresql_tells_other_connections_of_a_record_but_not_of_an_acknowledgement(committed_fleet):
    def is_told(seconds):
        return other.submit(wait_for_other_processes, seconds).result()

    worker = committed_fleet.enrol()
    with ThreadPoolExecutor(1) as other:
        assert not is_told(0.01)
        committed_fleet.pause()
        assert is_told(30) if connection.vendor == "postgresql" else not is_told(0.01)
        committed_fleet.ack(worker)
        assert not is_told(0.05)
        other.submit(connections.close_all).result()
