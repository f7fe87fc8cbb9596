import json
from pathlib import Path

import pytest

from replay import check, read_log

EXAMPLE = Path(__file__).parents[2] / "examples" / "ads.csv.gz"


@pytest.fixture(scope="package")
def log():
    return read_log(EXAMPLE)


@pytest.fixture(scope="package")
def baseline_text(log, tmp_path_factory):
    path = tmp_path_factory.mktemp("gate") / "baseline.json"
    check(log, path, {"model": "lr", "arms": "online,feedback", "publish_every": "30m"}, update=True)
    return path.read_text()


@pytest.fixture
def write_baseline(baseline_text, tmp_path):
    """A function that writes a copy of the baseline with `sections` replaced, and returns its path."""

    def write_copy(**sections):
        path = tmp_path / "baseline.json"
        path.write_text(json.dumps(json.loads(baseline_text) | sections))
        return path

    return write_copy
