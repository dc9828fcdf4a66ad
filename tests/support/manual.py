"""The shell commands of the manual, as a test runs them."""

import re
import shlex
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def commands_with(page, words, dots=()):
    """The page's commands that hold `words`, as lists of arguments. `dots` are the flags that `...` stands for."""
    text = (DOCS / page).read_text(encoding="utf-8").replace("\\\n", "")
    lines = "".join(re.findall(r"^```sh\n(.*?)^```", text, re.DOTALL | re.MULTILINE)).splitlines()
    return [shlex.split(line.replace("...", shlex.join(dots))) for line in lines if words in line]
