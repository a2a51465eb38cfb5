"""Puts a guard on one module object, and takes it off again.

Everything is an entry in the instance's `__dict__` that shadows a method of its class. Unlike a
hook, that also catches `model.forward(x)` and `generate`; unlike a subclass, it leaves
`type(model)` alone. The entries are closures over the module, so each way of copying it is
shadowed too, to leave them out of the copy.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType
from typing import TYPE_CHECKING, Any, NoReturn

from torch import nn

from ._dynamo import keep_out_of_graphs, run_eagerly
from ._report import IntegrityError, warn

if TYPE_CHECKING:
    from ._census import Census
    from ._guard import Guard

Method = Callable[..., Any]

ENTRY_POINTS = ("forward", "generate", "forward_features")
RECHECK_TRIES = 3
_ABSENT = object()


class Attachment:
    """A guard's entries on one module: the model, or a wrapper that adds `prefix` to its names.

    The module owns this, through those entries, and this owns all that leads back to the module.
    The guard refers to it weakly, so that keeping a guard does not keep its model alive.
    """

    def __init__(self, guard: "Guard", module: nn.Module, prefix: str = "") -> None:
        self.guard, self.module, self.prefix = guard, module, prefix
        self.census: Census | None = None
        """On the model, the tensors as sealed; None while they may be changing."""
        self._entries: dict[str, tuple[Method, object]] = {}
        self._last_replica: Callable[[], nn.Module | None] = lambda: None

    def attach(self, methods: Iterable[str] = ()) -> None:
        """Adds whichever entries are missing."""
        self._shadow("load_state_dict", self._load_state_dict)
        self._shadow("__reduce_ex__", self._reduce_ex)
        if self.prefix:
            self._shadow("forward", self._entry_point)
            return
        for name in (*ENTRY_POINTS, *methods):
            self._shadow(name, self._entry_point)
        self._shadow("_apply", self._apply)
        self._shadow("__deepcopy__", self._deepcopy)
        self._shadow("_replicate_for_data_parallel", self._replicate)
        if "__prepare_scriptable__" not in self._entries:
            self._put("__prepare_scriptable__", lambda: refuse_torchscript("scripted"))

    def detach(self) -> None:
        """Restores the module. An entry that others have wrapped since stays, and does nothing."""
        self._restore(vars(self.module))
        self._entries, self.census = {}, None

    def _shadow(self, name: str, make: Callable[[Method], Method]) -> None:
        # A scripted module caches a method when it is first looked up, which detaching must undo.
        previous = vars(self.module).get(name, _ABSENT)
        if name not in self._entries and has_method(self.module, name):
            original = getattr(self.module, name)
            # `generate` reads the signature of `forward`. The original's attributes stay behind:
            # torch.compile would follow them to the unguarded function.
            entry = functools.update_wrapper(make(original), original, updated=())
            self._put(name, entry)
            self._entries[name] = entry, previous

    def _put(self, name: str, entry: Method) -> None:
        self._entries[name] = entry, vars(self.module).get(name, _ABSENT)
        vars(self.module)[name] = entry

    def _restore(self, state: dict[str, Any], carry: Method = lambda previous: previous) -> None:
        for name, (entry, previous) in self._entries.items():
            if state.get(name) is entry:
                if previous is _ABSENT:
                    del state[name]
                else:
                    state[name] = carry(previous)

    def _entry_point(self, original: Method) -> Method:
        guard, thread = self.guard, self.guard._thread
        begin, finish = keep_out_of_graphs(guard._begin), keep_out_of_graphs(guard._finish)
        # torch.compile keeps a few graphs for each code object, so each method needs its own.
        call = FunctionType(_call.__code__.replace(), globals())

        @run_eagerly
        def guarded(*args: Any, **kwargs: Any) -> Any:
            # torch.compile follows this test, so a nested entry point does not break its graph.
            if thread.inside:
                return call(original, args, kwargs)
            tries, interrupt = 1, None
            while (scan := begin()) is not None:
                try:
                    try:
                        thread.inside = True
                        return call(original, args, kwargs)
                    except (KeyboardInterrupt, SystemExit) as caught:
                        interrupt = caught
                        raise
                    finally:
                        thread.inside = False
                        # Also if the forward failed: damage may be why, and then that is the error.
                        finish(scan)
                except IntegrityError as error:
                    if interrupt is not None:
                        raise interrupt from None
                    if not (error.retryable and guard._options.recheck and tries < RECHECK_TRIES):
                        raise
                    tries += 1
            return call(original, args, kwargs)

        return guarded

    def _apply(self, original: Method) -> Method:
        """`.to()`, `.half()`, `.cuda()`, `.share_memory()` and the like all come through here."""

        def apply(*args: Any, **kwargs: Any) -> Any:
            with self.guard._updating():
                return original(*args, **kwargs)

        return apply

    def _load_state_dict(self, original: Method) -> Method:
        def load(state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
            # torch has the better error for anything else.
            loading = state_dict if isinstance(state_dict, Mapping) else {}
            with self.guard._updating(loading, self.prefix):
                return original(state_dict, *args, **kwargs)

        return load

    def _reduce_ex(self, original: Method) -> Method:
        """`pickle`, `torch.save`, `copy` and most `deepcopy` calls come through here."""

        def reduce_ex(protocol: int) -> Any:
            parts = self._plain(original(protocol))
            self._warn_of_copy()
            return parts

        return reduce_ex

    def _plain(self, part: Any) -> Any:
        """A class may put its `__dict__` anywhere in what it reduces to."""
        if type(part) is tuple:
            return tuple(map(self._plain, part))
        if type(part) is dict:
            self._restore(part := dict(part))
        return part

    def _deepcopy(self, original: Method) -> Method:
        """For classes that copy themselves: scripted, traced by torch.fx, or parametrized."""

        def deepcopy(memo: dict[int, Any]) -> Any:
            twin: nn.Module = original(memo)
            self._restore(vars(twin), lambda previous: copy.deepcopy(previous, memo))
            self._warn_of_copy()
            return twin

        return deepcopy

    def _warn_of_copy(self) -> None:
        if self._entries and not self.prefix:
            warn("this copy of a protected model is not guarded; call protect() on it as well")

    def _replicate(self, original: Method) -> Method:
        """DataParallel over several devices calls replicas, and never the model itself."""

        def replicate() -> Any:
            # Replicas are made in a row and only then given their tensors; one scan serves all.
            last = self._last_replica()
            if last is None or not _is_bare(last, self.module):
                self._scan_for_replicas()
            replica: nn.Module = original()
            self._restore(vars(replica))
            self._last_replica = weakref.ref(replica)
            return replica

        return replicate

    def _scan_for_replicas(self) -> None:
        guard = self.guard
        before = guard.stats
        if (scan := guard._begin()) is not None:
            guard._finish(scan)
            after = guard.stats
            if (before.repaired, before.approximate) != (after.repaired, after.approximate):
                raise IntegrityError(
                    "DataParallel copied the weights before they were repaired; call it again. "
                    "Pass the DataParallel wrapper to protect() to have them repaired first",
                    retryable=True,
                )


def _call(method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Where torch.compile starts its graph. It would not start one in a forward of torch.nn."""
    return method(*args, **kwargs)


def _is_bare(replica: nn.Module, model: nn.Module) -> bool:
    own = getattr(replica, "_former_parameters", None)
    same = all(replica._buffers[key] is buffer for key, buffer in model._buffers.items())
    return not own and same and replica._modules == model._modules


def has_method(module: nn.Module, name: str) -> bool:
    """Whether `name` is a method that an entry in the instance would shadow."""
    found = getattr(module, name, None)
    shadowable = not isinstance(getattr(type(module), name, None), property)
    return callable(found) and not isinstance(found, nn.Module) and shadowable


def refuse_torchscript(how: str) -> NoReturn:
    """TorchScript would drop the guard without a word."""
    raise RuntimeError(
        f"a protected model cannot be {how}, because the result would not be guarded; "
        "call guard.detach() first, and protect the result"
    )
