"""The accounts that the tests fence with, and the example back end, are the ones in the docs."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs/fence-backends.md"


def documented(language):
    return re.search(rf"^```{language}\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)[1]
