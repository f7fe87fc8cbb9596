"""The command-line entry point."""

import signal
import sys
import traceback

from replay.process import tune_process
from replay.shadowing import reorder_sys_path
lazy from replay.cli.commands import app
lazy from replay.cli.stdout import check_stdout_writes
lazy from simulator.errors import InputError

# Exit status 1 is reserved for a failed check, so that CI never mistakes another failure for a regression.
_EXIT_INVALID_INPUT, _EXIT_INTERNAL_ERROR = 2, 3


def main() -> None:
    # These two must run before the lazy imports above are resolved.
    tune_process()
    reorder_sys_path()
    # Raise an exception, as Ctrl-C does, so that workers are terminated and temporary files are removed.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        with check_stdout_writes():
            app(prog_name="adreplay")
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(_EXIT_INVALID_INPUT)
    except Exception:
        traceback.print_exc()
        sys.exit(_EXIT_INTERNAL_ERROR)
