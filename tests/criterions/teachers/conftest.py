import pytest

from tests.support.building import build
from tests.support.corpora import write_corpora
from tests.support.teachers import WIDER, save_teacher, teach
from tests.support.training import TRANSFORMER


@pytest.fixture(scope="session")
def teacher(data, tmp_path_factory):
    path = tmp_path_factory.mktemp("teacher") / "teacher.pt"
    save_teacher(path, data, WIDER, "--decoder-layerdrop", "0.5", "-s", "src", "-t", "tgt")
    return path


@pytest.fixture(scope="session")
def ensemble(data, teacher):
    save_teacher(teacher.with_name("narrow.pt"), data, TRANSFORMER, seed=8)
    return f"{teacher}:{teacher.with_name('narrow.pt')}"


@pytest.fixture(scope="session")
def saved(data, teacher):
    """The top 4 classes of `teacher`. Do not change it."""
    return teach(data, teacher, teacher.with_name("saved"), top_k=4)


@pytest.fixture(scope="session")
def student(data):
    """Do not change it."""
    return build(data)


@pytest.fixture(scope="session")
def languages(tmp_path_factory):
    """English to German and to French with one dictionary, in the shards `pairs` and `pairs2`."""
    root = tmp_path_factory.mktemp("languages")
    write_corpora(root, "joined")
    return root
