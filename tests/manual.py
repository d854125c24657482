"""The examples in the manual."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


def commands(name):
    """The arguments of each `hmstunet` command in a shell block or at the start of a table row."""
    lines = "".join(blocks(name, "sh")).splitlines()
    lines += re.findall(r"^\| `(hmstunet .*?)`", page(name), re.MULTILINE)
    return [shlex.split(line.partition("hmstunet ")[2]) for line in lines]
