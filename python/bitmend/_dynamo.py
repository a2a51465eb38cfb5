"""Keeps the guard out of torch.compile's graphs, and the model in them.

A compiler may reorder or drop a call that it thinks has no effect on the weights, so the scan is
never part of a graph. It runs around the compiled forward instead.
"""

import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch._dynamo.eval_frame import skip_code

F = TypeVar("F", bound=Callable[..., Any])

_REASON = (
    "Bitmend scans the weights outside the graph. For fullgraph=True, compile the outermost "
    "module, and pass what torch.compile returns to protect()"
)
_EXPLAINED = (
    {"reason": _REASON} if "reason" in inspect.signature(torch.compiler.disable).parameters else {}
)


def keep_out_of_graphs(function: F) -> F:
    """Neither `function` nor anything that it calls is compiled; calling it breaks a graph."""

    # Before torch 2.7 an error shows no reason, only the name.
    def bitmend_cannot_scan_inside_a_graph(*args: Any) -> Any:
        return function(*args)

    return cast(F, torch.compiler.disable(bitmend_cannot_scan_inside_a_graph, **_EXPLAINED))


def run_eagerly(function: F) -> F:
    """No graph starts in `function`, but one may start in what it calls."""
    skip_code(function.__code__)
    return function


def frozen_copies(wrappers: Iterable[nn.Module]) -> dict[str, str]:
    """An entry for `coverage.skipped` if Inductor is set to fold weights into its graphs."""
    settings = [getattr(w, "get_compiler_config", lambda: None)() or {} for w in wrappers]
    everywhere = getattr(sys.modules.get("torch._inductor.config"), "freezing", False)
    if everywhere or any(setting.get("freezing") for setting in settings):
        return {"(compiled graphs)": "keep their own copy of the weights under Inductor's freezing"}
    return {}
