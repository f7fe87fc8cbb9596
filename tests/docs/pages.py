"""Parses the pages of the manual, and runs their code blocks.

A page's `sh` and `python` blocks run in order, in a directory that holds examples/ and cli.py. A block whose first line
is `# NAME.py` or `# NAME.toml` is saved under that name instead. A block with a `make` or `pip` line installs an
environment, and is skipped. Commands that cannot run here belong in `console` blocks.
"""

import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pytest

from replay import cli

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_FENCED_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_INTERPRETERS = {"sh": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}
_INSTALL_COMMAND = re.compile(r"^(\S*/)?(make|pip|python\S* -m pip)\b", re.MULTILINE)
_SHELL_SYNTAX = re.compile(r"[|<>$*;&~]")


def read_blocks(page, *languages):
    """Return the language and the text of each code block in one of `languages`."""
    blocks = _FENCED_BLOCK.findall(page.read_text(encoding="utf-8"))
    return [(language, text) for language, text in blocks if language in languages]


def read_prose(page):
    return _FENCED_BLOCK.sub("", page.read_text(encoding="utf-8"))


def collapse_whitespace(text):
    return " ".join(text.split())


def run_page(page, temporary_directory, examples=ROOT / "examples"):
    """Run the page in `temporary_directory`/work, and return the standard output of each block that ran.

    A `text` block quotes output: it must be part of what the last block before it printed.
    """
    working_directory, bin_directory = temporary_directory / "work", temporary_directory / "bin"
    shutil.copytree(examples, working_directory / "examples")
    shutil.copy(ROOT / "examples" / "ads.csv.gz", working_directory / "examples")
    shutil.copy(ROOT / "cli.py", working_directory)
    bin_directory.mkdir()
    for name, command in {"python": [sys.executable], "adreplay": [sys.executable, str(ROOT / "cli.py")]}.items():
        (bin_directory / name).write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        (bin_directory / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{bin_directory}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    environment["LOKY_MAX_CPU_COUNT"] = "1"  # pytest already uses every core, and tests/sweeps covers the workers

    outputs = []
    for language, text in read_blocks(page, "sh", "python", "toml", "text"):
        if language in ("python", "toml") and (header := re.match(r"# (\S+\.(py|toml))\n", text)):
            (working_directory / header[1]).write_text(text, encoding="utf-8")
        elif language == "text" and outputs:
            assert collapse_whitespace(text) in collapse_whitespace(outputs[-1]), (
                f"{page.name} quotes:\n{text}\nThe output is:\n{outputs[-1]}"
            )
        elif language in _INTERPRETERS and not _INSTALL_COMMAND.search(text):
            with chdir(working_directory), patch.dict(os.environ, environment):
                status, stdout, stderr = _run_block(language, text)
            assert status == 0, f"In {page.name}:\n{text}\n{stdout[-2000:]}\n{stderr[-2000:]}"
            outputs.append(stdout)
    return outputs


def _run_block(language, text):
    """Return the exit status, stdout and stderr. Plain `adreplay` commands run in this process, to save the imports."""
    if language == "sh" and not _SHELL_SYNTAX.search(text):
        commands = [shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines()]
        if all(command[0] == "adreplay" for command in commands if command):
            return _call_main(filter(None, commands))
    process = subprocess.run([*_INTERPRETERS[language], text], capture_output=True, text=True)
    return process.returncode, process.stdout, process.stderr


def _call_main(commands):
    stdout = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    with redirect_stdout(stdout), redirect_stderr(io.StringIO()) as stderr:
        for command in commands:
            with patch.object(sys, "argv", command), pytest.raises(SystemExit) as exit_info:
                cli.main()
            if exit_info.value.code:
                break
    return exit_info.value.code, stdout.buffer.getvalue().decode(), stderr.getvalue()
