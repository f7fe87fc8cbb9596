import pytest

from replay import read_log
from replay.experiments.generate import generate_file


@pytest.fixture(scope="package")
def log_path(tmp_path_factory):
    log_path = tmp_path_factory.mktemp("log") / "ads.parquet"
    generate_file(log_path, 12_000, seed=1, ctr=0.1, days=4, drift=1.5, ad_lifetime="1d", features=4)
    return log_path


@pytest.fixture(scope="package")
def log(log_path):
    return read_log(log_path)
