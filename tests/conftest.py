import pytest

from tests.support.training import binarise, write_corpus


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """Folder of train, valid and test text in the languages `src` and `tgt`. Do not change it."""
    return write_corpus(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="session")
def data(text, tmp_path_factory):
    """`text`, binarised. Do not change it."""
    return binarise(text, tmp_path_factory.mktemp("data"))
