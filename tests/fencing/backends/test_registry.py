import subprocess
import sys
import traceback

import pytest

from fleetcontrol.fencing.backends import BackendError, ReadBack, Refused, backend_names, get_backend
from tests.fencing.backends.manual import documented

# These URLs are only parsed.
WORKING = "litellm://:sk-admin@litellm.invalid"
SECRET = "hunter2"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a package that registers the docs' example, with any further source appended to it."""

    def install(more="", scheme="keyfiles"):
        (tmp_path / "your_package.py").write_text(documented("python") + more)
        metadata = tmp_path / "your_package-1.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Name: your-package\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(f"[fleetcontrol.backends]\n{scheme} = your_package:KeyFiles\n")
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    sys.modules.pop("your_package", None)


def test_each_variable_sets_up_a_back_end_and_a_broken_one_spoils_no_other(monkeypatch):
    monkeypatch.setenv("FLEETCONTROL_BACKEND_LLM_EU", f" {WORKING.replace('litellm:', 'LiteLLM:')}\r\n")
    monkeypatch.setenv("FLEETCONTROL_BACKEND_BROKEN", "nonsense")
    monkeypatch.setenv("FLEETCONTROL_BACKEND_UNSET", " ")
    assert backend_names() == ["broken", "llm_eu"]
    assert "SHA-256" in get_backend(" LLM_eu ").ref_hint
    with pytest.raises(BackendError, match="FLEETCONTROL_BACKEND_BROKEN: The URL is malformed"):
        get_backend("broken")
    with pytest.raises(BackendError, match=r"set up: broken, llm_eu.*Set FLEETCONTROL_BACKEND_CACHE"):
        get_backend("cache")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("hunter2", "malformed"),
        ("hunter2:a@db.invalid", "malformed"),
        ("postgresql://fence:hunter2/a@db.invalid", "percent-encode"),
        ("postgresql://fence:1/hunter2@db.invalid", "percent-encode"),
        ("postgresql://fence:1?hunter2@db.invalid", "percent-encode"),
        ("postgresql://fence:a@hunter2@db.invalid", "percent-encode"),
        ("postgresql://fence:a@hunter2/b@db.invalid", "percent-encode"),
        ("postgresql://fence:hunter2%zz@db.invalid", "percent-encoded"),
        ("postgresql://db.invalid?password=hunter2%zz", "percent-encoded"),
        ("redis://:1#hunter2@cache.invalid", "percent-encode"),
        ("redis://:hunter2@[cache", "malformed"),
        ("mysql://fence:hunter2@db.invalid", "Use one of: aws-iam, kubernetes"),
        ("vault://hunter2@vault.invalid", "token is missing"),
        ("vault://:hunter2@", "no host"),
        ("vault://vault.invalid?token=hunter2", "It takes: ca, namespace, token_file"),
        ("kubernetes://", "no host"),
        ("litellm://:hunter2%0Aa@litellm.invalid", "not one word"),
        ("aws-iam://KEY:hunter2@iam.invalid", "aws-iam://KEY_ID:SECRET@"),
        ("webhook://:hunter2@hooks.invalid", "at least 24 bytes"),
    ],
)
def test_a_bad_url_is_explained_without_its_secret(backend_at, url, cause):
    with pytest.raises(BackendError, match=cause) as failure:
        backend_at(url)
    assert SECRET not in "".join(traceback.format_exception(failure.value))


@pytest.mark.parametrize(
    ("scheme", "module", "client", "extra"),
    [("vault", "_vault", "hvac", "vault"), ("aws-iam", "_iam", "botocore", "aws")],
)
def test_a_missing_client_names_the_extra_to_install(backend_at, monkeypatch, scheme, module, client, extra):
    monkeypatch.delitem(sys.modules, f"fleetcontrol.fencing.backends.{module}", raising=False)
    monkeypatch.setitem(sys.modules, client, None)
    with pytest.raises(BackendError, match=rf"pip install 'fleetcontrol\[{extra}\]'"):
        backend_at(f"{scheme}://")


def test_importing_the_package_loads_no_client_and_no_django():
    code = "import sys, fleetcontrol.fencing.backends; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"django", "botocore", "hvac", "kubernetes", "psycopg", "redis", "httpx"} & set(loaded)


def test_a_url_with_a_password_is_no_reference(backend_at):
    with pytest.raises(Refused, match="secrets are never stored") as refusal:
        backend_at("postgresql://db.invalid").canonical(f"postgresql://crawler:{SECRET}@db.invalid")
    assert SECRET not in str(refusal.value)


def test_the_example_in_the_docs_is_found_by_its_entry_point_and_works(install, backend_at, tmp_path):
    install()
    key = tmp_path / "crawler"
    key.touch(0o600)
    backend = backend_at(f"keyfiles://{tmp_path}")
    prior = backend.check(" Crawler ")
    backend.fence("CRAWLER", "stop-epoch-42")
    assert backend.read_back("crawler") == ReadBack(True)
    backend.lift("crawler", prior, "stop-epoch-42")
    assert key.stat().st_mode & 0o777 == 0o600


def test_an_added_back_end_cannot_replace_a_built_in_one(install, backend_at):
    install(scheme="litellm")
    assert "SHA-256" in backend_at(WORKING).ref_hint


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise RuntimeError('broken')", "RuntimeError: broken"),
        ("import absent_client", "pip install 'absent_client'"),
        ("del KeyFiles.ref_hint", "ref_hint"),
        ("KeyFiles.check = lambda *_: {'when': object()}", "not JSON serializable"),
        ("KeyFiles.check = lambda *_: int('hunter2')", r"'\*\*\*'"),
    ],
)
def test_a_faulty_added_back_end_fails_like_any_other(install, backend_at, fault, cause):
    install(fault)
    with pytest.raises(BackendError, match=cause):
        backend_at(f"keyfiles://:{SECRET}@/").check("crawler")
