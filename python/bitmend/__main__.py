"""The `bitmend` command, as the wheel installs it."""

import signal
import sys

from . import _native


def main() -> int:
    """Runs the command line, and returns the exit code."""
    # Python's handler only sets a flag, which nothing would read until the command had finished.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(["bitmend", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
