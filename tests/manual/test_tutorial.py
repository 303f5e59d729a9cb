import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.manual.reading import ROOT
from tests.needs import free_port, program

NEXT = "-- the next block --"


def test_the_tutorials_commands_print_what_it_says(tmp_path):
    """As written, but for the port. In what it shows, three dots stand for any text."""
    program("curl")
    page = (ROOT / "docs/tutorial.md").read_text().replace("8000", str(free_port()))
    blocks = re.findall(r"^```(sh|text)\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert [language for language, _ in blocks] == ["sh", "text"] * (len(blocks) // 2)
    script = "".join(f"{commands}echo; echo {NEXT}\n" for _, commands in blocks[::2])
    env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "HOME": str(tmp_path)}
    with (tmp_path / "printed").open("w") as printed:
        streams = {"stdin": subprocess.DEVNULL, "stdout": printed, "stderr": subprocess.STDOUT}
        shell = subprocess.Popen(["bash", "-c", script], cwd=tmp_path, env=env, start_new_session=True, **streams)
    try:
        shell.wait(150)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    for (_, shown), said in zip(blocks[1::2], (tmp_path / "printed").read_text().split(NEXT)[:-1], strict=True):
        lines = (".*".join(re.escape(part.strip()) for part in line.split("...")) for line in shown.splitlines())
        assert re.search("(?s:.*)".join(lines), said), said
