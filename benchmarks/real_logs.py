"""The directory of the public logs that some tests and benchmarks read. The logs are not part of the repository."""

import os
from pathlib import Path

DATA_DIRECTORY = Path(os.environ.get("ADREPLAY_DATA_DIRECTORY", Path(__file__).resolve().parents[2] / "shared/data"))
