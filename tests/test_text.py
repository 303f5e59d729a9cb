import pytest

from fleetcontrol.validation.refusals import Invalid
from fleetcontrol.validation.text import checked_name, clean, mask_secrets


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
        ("sk-" + "0123456789abcdef" * 2, "[masked]"),
        ("sk-Zx_9-qT4mBv-7LkP_w2RfA", "[masked]"),
        ("key: 9f8e7d6c5b4a, api key: summer-2026", "key: [masked] api key: [masked]"),
        ("POST /bot123:SECRET/sendMessage", "POST /bot[masked]/sendMessage"),
        ("for url 'https://t.example/bot123%3ASECRET/getMe'", "for url 'https://t.example/bot[masked]/getMe'"),
        ("POST /services/T0AB/B0CD/secret", "POST /services/[masked]"),
        ("POST chat.example/api/webhooks/1234/se-cret", "POST chat.example/api/webhooks/1234/[masked]"),
        ("https://n8n.example/webhook/0b9d6c1e-7a52-4f0e-9c3b-5d1e8f2a4b67", "https://n8n.example/webhook/[masked]"),
        ("GET rpc.example/v3/9aa3d95b3bc440fa88ea12eaa4456161/eth", "GET rpc.example/v3/[masked]/eth"),
        ("/with/key/dQw4w9WgXcQ-b7Lp2Zk_Tn", "/with/key/[masked]"),
        ("/v1/models?key=SECRET&alt=sse&sig=a%2Fb%2Bc", "/v1/models?key=[masked]&alt=sse&sig=[masked]"),
        ("/weather?q=Oslo&appid=b1b15e88fa797225412429c1c50c122a", "/weather?q=Oslo&appid=[masked]"),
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
        "sk-learn-pipeline-worker-01 and sk-learn-Worker-7d9f8b6c5-x2x4q",
        "key: PROJ-12345",
        "see the ticket (key: PROJ-12345), and cache key: users/2026-11-03.",
        "https://git.example/acme/crawler/commit/3f786850e387550fdab836ed7e6dc881de23001b",
        "POST /v1/tickets/0b9d6c1e-7a52-4f0e-9c3b-5d1e8f2a4b67/batchUpdateSpreadsheetValues?status_code=404",
        "https://wiki.example/Incident_Review_2026-11-03?channel=1234567890123456789",
        "arn:aws:iam::123456789012:role/AmazonEC2ContainerServiceRole",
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
