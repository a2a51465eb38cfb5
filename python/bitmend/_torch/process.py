"""What all guards of a process share: their list, what they add to torch, and care around fork."""

import os
import threading
import weakref

from torch import nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from . import aliases as _aliases
from .dynamo import keep_out_of_graphs
from .inventory import TensorInventory
from .model import GuardedModel

lock = threading.RLock()
"""Held while a guard is made, so that two threads cannot protect one model twice."""
entries_lock = threading.RLock()
"""Held, briefly, while entries are added to modules or to torch, or are taken away."""

# Replaced and never changed, so that any thread may read it without the lock.
_models: tuple["weakref.ref[GuardedModel]", ...] = ()
_hooks: list[RemovableHandle] = []


def models() -> list[GuardedModel]:
    """Each model that has a guard."""
    return [model for ref in _models if (model := ref()) and not model.guard._detached]


def enrol(model: GuardedModel) -> None:
    """Makes a newly guarded model known."""
    global _models
    with entries_lock:
        _models = (*_models, weakref.ref(model))
        weakref.finalize(model, forget_unguarded).atexit = False
        _aliases.start_recording()
        if not _hooks:
            # Before the step, so that no other thread's scan undoes it; after it, because a step
            # with a closure has no gradients before.
            _hooks.append(register_optimizer_step_pre_hook(_note_step))
            _hooks.append(register_optimizer_step_post_hook(_note_step))


def forget_unguarded() -> None:
    """Forgets the models that are gone or detached. The last one leaves torch as it was."""
    global _models
    with entries_lock:
        _models = tuple(map(weakref.ref, models()))
        if not _models:
            _aliases.stop_recording()
            while _hooks:
                _hooks.pop().remove()


def refuse_nesting(model: nn.Module, inventory: TensorInventory) -> None:
    """A guard inside another would scan twice, and take the other's updates for faults."""
    for other in models():
        theirs, sealed = other.module, other.latest()
        if theirs is model or not sealed:
            continue
        if theirs in model.modules() or model in theirs.modules():
            for name, held in inventory.tensors.items():
                if held.identity in sealed.identities:
                    raise ValueError(
                        f"{name!r} is guarded already, as part of a {type(theirs).__name__}; "
                        "detach that guard, or leave its tensors out with exclude="
                    )


@keep_out_of_graphs
def _note_step(optimizer: Optimizer, *_: object) -> None:
    if live := models():
        groups = optimizer.param_groups
        stepped = [p for group in groups for p in group["params"] if p.grad is not None]
        for model in live:
            model.note_step(stepped)


def _after_fork() -> None:
    global lock, entries_lock
    lock, entries_lock = threading.RLock(), threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
