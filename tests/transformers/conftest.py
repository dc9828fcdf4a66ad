import logging

import pytest


@pytest.fixture
def said(caplog):
    """Returns what xentw.transformers has logged."""
    caplog.set_level(logging.INFO, "xentw.transformers")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "xentw.transformers"]
