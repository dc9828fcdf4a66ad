import gc
import logging

import pytest


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """A trainer collects garbage several times, which takes far longer than to train a tiny model."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def said(caplog):
    """Returns what xentw.transformers has logged."""
    caplog.set_level(logging.INFO, "xentw.transformers")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "xentw.transformers"]


@pytest.fixture(autouse=True)
def own_datasets_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
