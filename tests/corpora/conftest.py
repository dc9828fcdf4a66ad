import pytest

from tests.support.corpora import write_corpora


@pytest.fixture(scope="session")
def pieces(tmp_path_factory):
    """Do not change it."""
    return write_corpora(tmp_path_factory.mktemp("pieces"), "pieces")


@pytest.fixture(scope="session")
def joined(tmp_path_factory):
    """Do not change it."""
    return write_corpora(tmp_path_factory.mktemp("joined"), "joined")
