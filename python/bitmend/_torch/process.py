"""What all guards of a process share: their list, the hooks on optimizers, and care around fork."""

import os
import threading
import weakref
from typing import TYPE_CHECKING

from torch import nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from .dynamo import keep_out_of_graphs

if TYPE_CHECKING:
    from .guard import Guard
    from .inventory import TensorInventory

lock = threading.RLock()
"""Held while a guard is made or withdrawn, so that two threads cannot protect one model twice."""

# Replaced and never changed, so that any thread may read it without the lock.
_guards: tuple["weakref.ref[Guard]", ...] = ()
_hooks: list[RemovableHandle] = []


def guards() -> list[tuple["Guard", nn.Module]]:
    """Each attached guard, with its model."""
    found = (guard for ref in _guards if (guard := ref()) and not guard._detached)
    return [(guard, attachment.module) for guard in found if (attachment := guard._attachment())]


def enrol(guard: "Guard") -> None:
    """Makes a new guard known."""
    global _guards
    with lock:
        _guards = (*(weakref.ref(other) for other, _ in guards()), weakref.ref(guard))
        if not _hooks:
            # Before the step, so that no other thread's scan undoes it; after it, because a step
            # with a closure has no gradients before.
            _hooks.append(register_optimizer_step_pre_hook(_note_step))
            _hooks.append(register_optimizer_step_post_hook(_note_step))


def withdraw(guard: "Guard") -> None:
    """Forgets a guard. The last one takes the hooks with it."""
    global _guards
    with lock:
        _guards = tuple(weakref.ref(other) for other, _ in guards() if other is not guard)
        while _hooks and not _guards:
            _hooks.pop().remove()


def refuse_nesting(model: nn.Module, inventory: "TensorInventory") -> None:
    """A guard inside another would scan twice, and take the other's updates for faults."""
    for other, theirs in guards():
        attachment = other._attachment()
        sealed = attachment and attachment.latest()
        if theirs is model or not sealed:
            continue
        if theirs in model.modules() or model in theirs.modules():
            guarded = {held.identity for held in sealed.tensors.values()}
            for name, held in inventory.tensors.items():
                if held.identity in guarded:
                    raise ValueError(
                        f"{name!r} is guarded already, as part of a {type(theirs).__name__}; "
                        "detach that guard, or leave its tensors out with exclude="
                    )


@keep_out_of_graphs
def _note_step(optimizer: Optimizer, *_: object) -> None:
    if live := guards():
        groups = optimizer.param_groups
        stepped = [p for group in groups for p in group["params"] if p.grad is not None]
        for guard, _model in live:
            if attachment := guard._attachment():
                attachment.note_step(stepped)


def _after_fork() -> None:
    global lock
    lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
