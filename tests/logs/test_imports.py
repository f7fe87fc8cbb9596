import subprocess
import sys
from pathlib import Path

from tests.logs.sample import make_sample


def test_reading_files_does_not_import_pandas(tmp_path):
    make_sample().to_csv(tmp_path / "a.csv")
    make_sample().to_parquet(tmp_path / "b.parquet")
    script = (
        "import sys; from replay.logs import read_log; log = read_log(sys.argv[1]); "
        "log.exclude_leaks().fingerprint; assert 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, cwd=Path(__file__).parents[2])
