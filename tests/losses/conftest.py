import pytest

from xentw.losses import chunks


@pytest.fixture
def small_chunks(monkeypatch):
    for name in ("_CPU_CHUNK", "_DEVICE_CHUNK"):
        monkeypatch.setattr(chunks, name, (0, 6))
