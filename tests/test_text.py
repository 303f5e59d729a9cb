import pytest

from fleetcontrol.refusals import Invalid
from fleetcontrol.text import checked_name, clean, mask_secrets


@pytest.mark.parametrize(
    ("typed", "kept"),
    [
        ("leaked sk-proj-Ab3dEf6hIj9kLm2nOp today", "leaked [masked] today"),
        ("AKIAIOSFODNN7EXAMPLE was public", "[masked] was public"),
        ("ghp_" + "a1" * 18, "[masked]"),
        ("fcj_" + "x" * 43, "[masked]"),
        ("xoxb-1234567890-abcdefghij", "[masked]"),
        ("jwt eyJhbGciOiJIUzI1.eyJzdWIiOiIxMjM0.c2ln", "jwt [masked]"),
        ("Authorization: Bearer abc123def456", "Authorization: Bearer [masked]"),
        ("DB_PASSWORD=hunter22 in the log", "DB_PASSWORD=[masked] in the log"),
        ("postgres://app:s3cret@db/prod", "postgres://app:[masked]@db/prod"),
        ("-----BEGIN RSA PRIVATE KEY-----\nMIIE\n-----END RSA PRIVATE KEY----- found", "[masked] found"),
    ],
)
def test_keys_and_tokens_are_masked(typed, kept):
    assert mask_secrets(typed) == kept


@pytest.mark.parametrize(
    "typed",
    [
        "provider incident INC-1207",
        "token: expired, and the bearer of bad news",
        "risk-assessment-for-the-quarter-2026",
        "bad deploy 3f786850e387550fdab836ed7e6dc881de23001b",
        "see https://status.example.com:8443/incidents/42",
        "sk-learn-pipeline-retraining is looping",
    ],
)
def test_ordinary_reasons_are_left_alone(typed):
    assert mask_secrets(typed) == typed


def test_cleaning_keeps_lines_and_drops_what_could_deceive_a_terminal():
    assert clean(" a\r\nb\rc\x1b[2J\x00\u202e\ud800\té ") == "a\nb\nc[2J\té"


@pytest.mark.parametrize("name", ["", " ", "a\nb", "a\x00", "\ud800", "x" * 201])
def test_a_name_that_cleaning_would_change_is_refused(name):
    with pytest.raises(Invalid):
        checked_name(name, field="worker_id")
