"""ONNX Runtime's session options, under its own names, and their translation for the core."""

from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any

from .._core.report import warn

CPU = "CPUExecutionProvider"


class GraphOptimizationLevel(IntEnum):
    """As ONNX Runtime's."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """As ONNX Runtime's."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


_LEVELS = {0: "disabled", 1: "basic", 2: "extended", 3: "layout", 99: "all"}

# The options that a guarded session lacks, with the only value that each may have.
_FIXED = {
    "enable_mem_reuse": True,
    "enable_profiling": False,
    "execution_order": 0,
    "optimized_model_filepath": "",
    "use_per_session_threads": True,
}

# ONNX Runtime's own options do not list their entries, so the usual ones are asked for by name.
_USUAL_ENTRIES = [
    "ep.context_enable",
    "optimization.disable_specified_optimizers",
    "optimization.enable_gelu_approximation",
    "session.disable_prepacking",
    "session.disable_quant_qdq",
    "session.dynamic_block_base",
    "session.force_spinning_stop",
    "session.inter_op.allow_spinning",
    "session.intra_op.allow_spinning",
    "session.intra_op_thread_affinities",
    "session.load_model_format",
    "session.qdqisint8allowed",
    "session.set_denormal_as_zero",
    "session.use_device_allocator_for_initializers",
    "session.use_env_allocators",
    "session.x64quantprecision",
]


@dataclass
class SessionOptions:
    """The part of ONNX Runtime's `SessionOptions` that a guarded session takes."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    _entries: dict[str, str] = field(default_factory=dict, init=False)
    _dimensions: dict[str, int] = field(default_factory=dict, init=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Entries that decide where the weights lie are refused when the session is made."""
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"SessionOptions has no entry {key!r}")
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._dimensions[name] = size

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self.__dataclass_fields__ and not _is_fixed(name, value):
            raise _refusal(name)
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name not in _FIXED:
            raise _refusal(name)
        return _FIXED[name]


def _is_fixed(name: str, value: object) -> bool:
    # The members of ONNX Runtime's enums do not equal their numbers.
    return (name, getattr(value, "value", value)) in _FIXED.items()


def _refusal(name: str) -> AttributeError:
    return AttributeError(f"a guarded session has no option {name!r}; leave it out")


def for_core(options: object) -> dict[str, Any]:
    """The fields of the core's `onnx::Options`."""
    if options is None:
        options = SessionOptions()
    elif not isinstance(options, SessionOptions):
        options = _copy_of(options)
    for name in ("intra_op_num_threads", "inter_op_num_threads"):
        if not 0 <= getattr(options, name) < 2**16:
            raise ValueError(f"{name} must be from 0 to 65535, not {getattr(options, name)}")
    severity = int(options.log_severity_level)
    return {
        "intra_threads": int(options.intra_op_num_threads),
        "inter_threads": int(options.inter_op_num_threads),
        "parallel": ExecutionMode(int(options.execution_mode)) == ExecutionMode.ORT_PARALLEL,
        "optimization": _LEVELS[GraphOptimizationLevel(int(options.graph_optimization_level))],
        "arena": bool(options.enable_cpu_mem_arena),
        "memory_pattern": bool(options.enable_mem_pattern),
        "deterministic": bool(options.use_deterministic_compute),
        "log_severity": 2 if severity == -1 else severity,
        "entries": dict(options._entries),
        "dimensions": {name: int(size) for name, size in options._dimensions.items()},
    }


def _copy_of(theirs: Any) -> SessionOptions:
    """All that can be read from an `onnxruntime.SessionOptions`."""
    if not hasattr(theirs, "get_session_config_entry"):
        raise TypeError(f"sess_options takes SessionOptions, not {type(theirs).__name__}")
    for name, fixed in _FIXED.items():
        if not _is_fixed(name, getattr(theirs, name, fixed)):
            raise ValueError(*_refusal(name).args)
    if getattr(theirs, "has_providers", bool)():
        raise ValueError(*_refusal("add_provider").args)
    names = [option.name for option in fields(SessionOptions) if option.init]
    ours = SessionOptions(**{name: getattr(theirs, name) for name in names})
    for key in _USUAL_ENTRIES:
        try:
            ours.add_session_config_entry(key, theirs.get_session_config_entry(key))
        except RuntimeError:
            continue
    warn(
        "onnxruntime.SessionOptions does not show its initializers, dimension overrides or rarer "
        "entries, so any such are not applied; use bitmend.onnx.SessionOptions"
    )
    return ours


def check_providers(providers: Any, provider_options: Any) -> None:
    """Refuses all but the CPU provider, with no options of its own."""
    settings = list(provider_options or [])
    for provider in [providers] if isinstance(providers, str) else providers or []:
        name, *own = provider if isinstance(provider, tuple) else (provider,)
        if name != CPU:
            raise ValueError(f"the provider {name!r} cannot be guarded; use only {CPU!r}")
        settings += own
    for key in (key for setting in settings for key in setting):
        raise ValueError(f"a guarded session has no provider option {key!r}; leave it out")
