"""Markers that several test packages share."""

import pytest

from benchmarks.real_logs import DATA_DIRECTORY

requires_real_logs = pytest.mark.skipif(not DATA_DIRECTORY.exists(), reason="needs the real logs")
