import io
from concurrent.futures import ThreadPoolExecutor

import numba

from replay.output.progress import COMPILE_NOTICE, show_progress


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


def test_a_pipe_gets_no_bar(capsys):
    with show_progress("Replaying") as progress:
        progress(1, 2)
    assert capsys.readouterr() == ("", "")


def test_a_terminal_gets_a_bar_on_standard_error(capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", terminal := FakeTerminal())
    with show_progress("Replaying") as progress:
        progress(1, 2)
    assert "50%" in terminal.getvalue()
    assert capsys.readouterr().out == ""


def test_compiling_is_announced_once_even_from_worker_threads(capsys):
    kernels = [numba.njit(lambda x: x + 1), numba.njit(lambda x: x + 2)]
    for expected in (f"{COMPILE_NOTICE}\n", ""):
        with show_progress("Replaying"), ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda kernel: kernel(1), kernels))
        assert capsys.readouterr().err == expected
