import csv
import hashlib
import io
import json
import re

import pytest
from django.test import Client

from fleetcontrol.api.long_reads import AT_ONCE
from fleetcontrol.audit.precedence import deciding
from fleetcontrol.reports.verify_chain import verify_export
from fleetcontrol.reports.verify_database import current_head
from fleetcontrol.validation.refusals import Invalid


@pytest.fixture
def start(fleet):
    """Begin a download, and leave it unread."""

    def start(query="", reader=fleet.owner):
        return Client(headers={"Authorization": f"Bearer {fleet.secret_of(reader)}"}).get(
            f"/api/v1/audit/export?{query}"
        )

    return start


def lines_of(response):
    return response.getvalue().decode().splitlines()


def test_a_full_export_verifies_and_follows_the_recipe_in_the_docs(story, start):
    response = start()
    lines = lines_of(response)
    result = verify_export(lines, current_head())
    assert (result.intact, str(result.head)) == (True, response["Fleetcontrol-Checkpoint"])
    for entry in map(json.loads, lines):
        claimed = entry.pop("hash")
        assert hashlib.sha256(json.dumps(entry, sort_keys=True, separators=(",", ":")).encode()).hexdigest() == claimed


def test_an_export_that_is_altered_deleted_from_reordered_or_truncated_fails(fleet, start):
    lines = lines_of(start())
    altered = lines[4].replace("ops-lead", "someone")
    for middle in ([altered, lines[5]], [lines[5]], [lines[5], lines[4]]):
        assert verify_export([*lines[:4], *middle, *lines[6:]]).findings[0].entry == 5
    assert verify_export(lines[:4], current_head()).findings[0].entry == 5
    assert "Only a full export" in verify_export(lines_of(start("scope=fleet"))).findings[0].problem
    twice, extra = (lines[0].replace("{", f'{{"{name}":"someone",', 1) for name in ("actor", "note"))
    for bad in (
        [],
        [lines[0][:40]],
        [twice],
        [extra],
        ["[]"],
        [lines[0].replace(":1,", ':"1",', 1)],
        lines_of(start("format=csv")),
    ):
        with pytest.raises(Invalid):
            verify_export(bad)


def test_no_cell_is_taken_for_a_formula_whatever_the_spreadsheet_splits_on(fleet, start):
    for reason in ("=1+1", "+1", "-1", "@SUM(A1)", "a;=1+1", "a\n=1+1", "a\t=1", 'Störung, "groß"'):
        fleet.pause(reason=reason)
    fleet.enrol("=cmd")
    content = start("format=CSV").getvalue()
    assert content.startswith(b"\xef\xbb\xbfid,at,")
    text = content.decode("utf-8-sig")
    for delimiter in ",;\t":
        cells = [cell for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if re.match(r"\s*[-=+@]", cell)]
    paused = [row for row in csv.DictReader(io.StringIO(text, newline="")) if row["state"] == "pause"]
    assert (paused[0]["reason"], paused[-1]["reason"]) == ("'=1+1", 'Störung, "groß"')


def test_an_export_holds_only_what_its_reader_may_see_and_ends_where_it_began(story, fleet, start):
    response = start(reader=fleet.person("auditor", "fleet/a"))
    fleet.stop("fleet/a")
    entries = list(map(json.loads, lines_of(response)))
    assert {entry["scope"] for entry in entries if entry["action"] != "epoch.published"} == {"fleet/a", "fleet/a/eu"}
    assert [entry["subject"] for entry in entries if entry["action"] == "epoch.published"] == ["epoch:1", "epoch:2"]


def test_only_a_few_downloads_run_at_once_and_each_gives_its_turn_back(start):
    running = [start() for _ in range(AT_ONCE)]
    refused = start()
    assert (refused.status_code, refused["Retry-After"]) == (503, "1")
    assert all(map(lines_of, running))
    assert lines_of(start())


def test_a_download_waits_between_batches_only_while_a_decision_is_under_way(start, waits):
    assert lines_of(start())
    assert not waits
    with deciding():
        assert lines_of(start())
    assert sum(waits) == pytest.approx(1, abs=0.02)
