"""Copies of a program's `SessionOptions`, for the core to change."""

import weakref
from collections.abc import Iterable
from typing import Any

from .. import _native
from .runtime import extension, onnxruntime

_DISABLED = "optimization.disable_specified_optimizers"

_ATTRIBUTES = (
    "enable_cpu_mem_arena",
    "enable_mem_pattern",
    "enable_mem_reuse",
    "execution_mode",
    "execution_order",
    "graph_optimization_level",
    "inter_op_num_threads",
    "intra_op_num_threads",
    "log_severity_level",
    "use_deterministic_compute",
)


# The smallest model, `y = Identity(x)`.
_IDENTITY = (
    b"\x08\x07\x42\x02\x10\x0d\x3a\x2b\x0a\x10\x0a\x01x\x12\x01y\x22\x08Identity\x12\x01g"
    b"\x5a\x09\x0a\x01x\x12\x04\x0a\x02\x08\x01\x62\x09\x0a\x01y\x12\x04\x0a\x02\x08\x01"
)

_register = onnxruntime.SessionOptions.register_custom_ops_library
_libraries: "weakref.WeakKeyDictionary[Any, list[str]]" = weakref.WeakKeyDictionary()
"""The custom operators of some options, which the engine's own copy would leave out."""


def register_custom_ops_library(options: Any, library: str) -> None:
    """Adds the custom operators of a shared library."""
    _register(options, library)
    if library != _native.__file__:
        _libraries.setdefault(options, []).append(library)


def copy(options: Any, disabled_optimizers: Iterable[str] | None = None) -> Any:
    """The engine copies options only for a session, so one is begun and dropped."""
    # That session would leave a profile behind.
    if is_profiled := options.enable_profiling:
        options.enable_profiling = False
    try:
        made = extension.InferenceSession(options, _IDENTITY, False, False).session_options
    finally:
        if is_profiled:
            options.enable_profiling = True
    made.enable_profiling = is_profiled
    for library in _libraries.get(options, ()):
        register_custom_ops_library(made, library)
    if names := sorted(disabled_optimizers or ()):
        # Some engines split this list at semicolons, and others at commas.
        made.add_session_config_entry(_DISABLED, f"{';'.join(names)};,{','.join(names)}")
    return made


Readable = tuple[dict[str, Any], list[tuple[str, str]], list[str]]
"""The attributes, entries and libraries of some options, which can be pickled."""


def to_readable(options: Any) -> Readable:
    attributes = {name: getattr(options, name) for name in _ATTRIBUTES}
    return attributes, _native.onnx_entries(options), _libraries.get(options, [])


def from_readable(readable: Readable) -> Any:
    options, (attributes, entries, libraries) = onnxruntime.SessionOptions(), readable
    for entry in entries:
        options.add_session_config_entry(*entry)
    for name, value in attributes.items():
        setattr(options, name, value)
    for library in libraries:
        register_custom_ops_library(options, library)
    return options
