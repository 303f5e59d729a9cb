import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def table(heading):
    """The rows of a table of docs/reference.md, as lists of cells."""
    section = (ROOT / "docs/reference.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| `")]


def documented(heading):
    """The names in that table's first column."""
    return {name for row in table(heading) for name in re.findall(r"`([\w<>-]+)", row[0])}
