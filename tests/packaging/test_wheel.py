"""The wheel, built without the network, and run from outside the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from replay.version import VERSION

ROOT = Path(__file__).parents[2]
PACKAGES = ("policies", "replay", "simulator")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    [path] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path_factory.mktemp("dist")), versions=["standard"])
    with zipfile.ZipFile(path) as archive:
        yield archive


def test_the_wheel_contains_exactly_the_source_files_and_templates(wheel):
    sources = {
        path.relative_to(ROOT).as_posix()
        for package in PACKAGES
        for path in (ROOT / package).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert "replay/output/report/templates/page.html" in sources
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == sources


def test_the_wheel_provides_the_adreplay_command(wheel, tmp_path):
    wheel.extractall(tmp_path)
    script = (
        "from importlib.metadata import entry_points; "
        "main = entry_points(group='console_scripts')['adreplay'].load(); print(main.__code__.co_filename); main()"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-Pc", script, "--version"], env=environment, text=True)
    assert output.splitlines() == [str(tmp_path / "replay/cli/__init__.py"), f"adreplay {VERSION}"]
