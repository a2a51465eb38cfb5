"""Keeps the guard out of torch.compile's graphs, and the model in them.

A compiler may reorder or drop a call that it thinks has no effect on the weights, so the scan is
never part of a graph. It runs around the compiled forward instead.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import nn

F = TypeVar("F", bound=Callable[..., Any])

_REASON = (
    "Bitmend scans the weights outside the graph. For fullgraph=True, compile the outermost "
    "module, and pass what torch.compile returns to protect()"
)
# Importing `torch._dynamo` takes seconds. From torch 2.7 on, its native part can do all of this.
_frames: Any = torch._C._dynamo.eval_frame
_IS_NATIVE = hasattr(_frames, "_FrameExecStrategy")


def keep_out_of_graphs(function: F) -> F:
    """Neither `function` nor anything that it calls is compiled; calling it breaks a graph."""

    # Before torch 2.7 an error shows no reason, only the name.
    def bitmend_cannot_scan_inside_a_graph(*args: Any) -> Any:
        return function(*args)

    wrapper: Any = bitmend_cannot_scan_inside_a_graph
    if not _IS_NATIVE:
        return cast(F, torch.compiler.disable(wrapper))
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(wrapper.__code__, _frames._FrameExecStrategy(skip, skip))
    wrapper._torchdynamo_disable, wrapper._torchdynamo_disable_msg = True, _REASON
    return cast(F, wrapper)


def run_eagerly(function: F) -> F:
    """No graph starts in `function`, but one may start in what it calls."""
    if _IS_NATIVE:
        actions = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(*actions))
    else:
        _frames.skip_code(function.__code__)
    return function


def frozen_copies(wrappers: Iterable[nn.Module]) -> dict[str, str]:
    """An entry for `coverage.skipped` if Inductor is set to fold weights into its graphs."""
    settings = [getattr(w, "get_compiler_config", lambda: None)() or {} for w in wrappers]
    everywhere = getattr(sys.modules.get("torch._inductor.config"), "freezing", False)
    if everywhere or any(setting.get("freezing") for setting in settings):
        return {"(compiled graphs)": "keep their own copy of the weights under Inductor's freezing"}
    return {}
