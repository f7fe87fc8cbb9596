import pytest

from replay.logs.ordering import sorter
from replay.logs.sources import source, text


@pytest.fixture
def low_memory(monkeypatch):
    """Lower the memory limits, so that a log of a few hundred rows takes every out-of-core code path."""
    monkeypatch.setattr(sorter, "RUN_BYTES", 2000)
    monkeypatch.setattr(sorter, "_BLOCKS_PER_RUN", 4)
    monkeypatch.setattr(source, "MEMORY_BYTES", 0)
    monkeypatch.setattr(text, "BLOCK_BYTES", 2048)
    monkeypatch.setattr(source, "BATCH_ROWS", 37)
