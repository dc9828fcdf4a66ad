import logging

import pytest

from tests.support.training import binarise, write_corpus
from xentw.utils import write_links


@pytest.fixture(scope="session")
def linked(tmp_path_factory):
    """Data with links: the diagonal, and a second link for each first word. Sentences of two words have none."""
    root = tmp_path_factory.mktemp("linked")
    text = write_corpus(root / "text")
    for split in ("train", "valid", "test"):
        lengths = [len(line.split()) for line in (text / f"{split}.tgt").read_text().splitlines()]
        write_links(text / f"{split}.links", ([(1, 0), *enumerate(range(n))] if n > 2 else [] for n in lengths))
    return binarise(text, root / "data", "--align-suffix", "links")


@pytest.fixture
def log(caplog):
    """`caplog`, with xentw's own lines."""
    caplog.set_level(logging.INFO, "xentw")
    return caplog
