import os
import sys

import pytest
import torch

from tests.support.backends import Backend, use_triton_interpreter
from tests.support.commands import run
from tests.support.training import binarise, write_corpus

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or TRL would report each trainer that a test builds


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the backend tests on CUDA, not on the CPU")


def pytest_configure(config):
    if not config.getoption("--gpu"):
        if sys.platform == "linux":  # Triton exists for Linux only
            use_triton_interpreter()
    elif not torch.cuda.is_available():
        raise pytest.UsageError("--gpu: torch finds no CUDA device")


def _backend_arguments(test, path):
    return {"backend", "compiled_backend"} & set(test.fixturenames) if path.parent.name in ("kernels", "losses") else ()


def pytest_generate_tests(metafunc):
    """In the tests of kernels and losses, `backend` is each backend, and `compiled_backend` all but the first."""
    if metafunc.config.getoption("--gpu"):
        backends = [Backend("reference", "cuda"), Backend("lean", "cuda"), Backend("triton", "cuda")]
    else:
        backends = [Backend("reference", "cpu"), Backend("lean", "cpu"), Backend("cpu", "cpu")]
        backends += [Backend("triton", "cpu")] if sys.platform == "linux" else []
    for fixture, values in (("backend", backends), ("compiled_backend", backends[1:])):
        if fixture in _backend_arguments(metafunc, metafunc.definition.path):
            metafunc.parametrize(fixture, values, ids=[backend.name for backend in values])


def pytest_collection_modifyitems(config, items):
    """`--gpu` keeps the tests that take a backend or are marked `gpu`; otherwise those marked `gpu` are left out."""

    def wanted(item):
        needs_gpu = item.get_closest_marker("gpu") is not None
        return needs_gpu or _backend_arguments(item, item.path) if config.getoption("--gpu") else not needs_gpu

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """Folder of train, valid and test text in the languages `src` and `tgt`. Do not change it."""
    return write_corpus(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="session")
def data(text, tmp_path_factory):
    """`text`, binarised. Do not change it."""
    return binarise(text, tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def monolingual_data(text, tmp_path_factory):
    """The target side of `text`, binarised for a language model. Do not change it."""
    folder = tmp_path_factory.mktemp("monolingual")
    splits = [f"--{split}pref={text / split}.tgt" for split in ("train", "valid")]
    run("fairseq-preprocess", "--only-source", *splits, "--destdir", folder)
    return folder
