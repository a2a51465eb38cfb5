"""The `bitmend` command, as the wheel installs it."""

import os
import signal
import sys

from . import _native
from ._onnx import library as _onnx_library


def main() -> int:
    """Runs the command line, and returns the exit code."""
    # Python's handler only sets a flag, which nothing would read until the command had finished.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # The core would ask the first Python on the path, which need not be this one.
    if library := _onnx_library.find():
        os.environ["ORT_DYLIB_PATH"] = library
    return _native.main(["bitmend", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
