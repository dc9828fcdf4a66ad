"""The manual's pages, their code blocks, and their shell commands as a test runs them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]}


def read(page):
    return PAGES[page].read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", read(page), re.DOTALL | re.MULTILINE)


def commands_with(page, words, dots=()):
    """The page's commands that hold `words`, as lists of arguments. `dots` are the flags that `...` stands for."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line.replace("...", shlex.join(dots))) for line in lines if words in line]
