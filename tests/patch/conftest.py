import pytest


@pytest.fixture(autouse=True)
def _fuse_small_calls(monkeypatch):
    monkeypatch.setattr("wavenorm._patch.blocks.calls._MIN_VALUES", 0)
    monkeypatch.setattr("wavenorm._patch.blocks.calls._MIN_BATCH_NORM_VALUES", 0)
