"""Each message that docs/troubleshooting.md quotes stands in the source that it is credited to."""

import ast
import functools
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8")
QUOTED = re.findall(r"^\| `(.+?)`(?: \((\w+)\))?", PAGE, re.MULTILINE)
FILES = {"fairseq": ["trainer.py", "../fairseq_cli/train.py"], "hydra": ["_internal/config_loader_impl.py"]}


@functools.cache
def strings(package):
    """The package's string literals, with the fields of an f-string left out."""
    if package:
        origin = Path(find_spec(package).origin)
        files = [origin.parent / name for name in FILES.get(package, [origin.name])]
    else:
        files = [ROOT / "_xentw_autoload.py", *ROOT.glob("xentw/**/*.py")]
    found = []
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_bytes()))):
        parts = node.values if isinstance(node, ast.JoinedStr) else [node]
        found.append("\0".join(str(part.value) for part in parts if isinstance(part, ast.Constant)))
    return list(filter(None, found))


def test_every_row_of_messages_quotes_one():
    tables = re.findall(r"^\| message .*\n.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)
    assert len(QUOTED) == len("".join(tables).splitlines()) > 0


@pytest.mark.parametrize(("quote", "package"), QUOTED)
def test_the_message_exists(quote, package):
    pattern = re.compile(".+".join(map(re.escape, quote.split("..."))))
    assert any(map(pattern.search, strings(package)))
