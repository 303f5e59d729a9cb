import subprocess
import sys
import zipfile
from pathlib import Path

from tests.installation import Installation

CHECKOUT = Path(__file__).parents[1]


def test_a_wheel_serves_the_board_outside_the_checkout(tmp_path, monkeypatch):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=CHECKOUT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    monkeypatch.chdir(tmp_path)
    with Installation(tmp_path / "server", empty=True, env={"PYTHONPATH": str(tmp_path / "site")}) as server:
        where = server.command(
            "shell", "--no-imports", "-c", "from django.conf import settings; print(settings.STATICFILES_DIRS[0])"
        )
        assert where.stdout.strip() == str(tmp_path / "site/fleetcontrol/static")
        page = server.http.get(server.log.read_text().split()[-1])
        assets = [part.split('"')[0] for part in page.text.split('="/static/')[1:]]
        assert (page.status_code, len(assets) > 1) == (200, True)
        assert {server.http.get(f"{server.url}/static/{asset}").status_code for asset in assets} == {200}
