"""Finds the model in what the user passes: a wrapper, a pipeline or a package."""

from typing import Any

from torch import nn

from . import aoti as _aoti
from . import unreached as _unreached


def _module_of(model: Any) -> nn.Module:
    """The module that runs a package or a pipeline."""
    if isinstance(model, nn.Module):
        return model
    if _aoti.is_package(model):
        return _aoti.Runner.of(model)
    kind, held = type(model).__name__, getattr(model, "__dict__", {})
    modules = {key: value for key, value in held.items() if isinstance(value, nn.Module)}
    if list(modules) == ["model"]:
        return modules["model"]
    if modules:
        choices = ", ".join(f".{key}" for key in modules)
        raise TypeError(f"a {kind} is not a torch.nn.Module; pass each of its modules: {choices}")
    advice = f", which {why.partition(', which ')[2]}" if (why := _unreached.engine(model)) else ""
    raise TypeError(f"expected a torch.nn.Module, not {kind}{advice}")


def refuse_serving_from_a_copy(model: nn.Module) -> None:
    """Guarding the weights that such a wrapper keeps would guard none of its answers."""
    kinds = {(kind.__module__, kind.__name__) for kind in type(model).__mro__}
    if ("ultralytics.engine.model", "Model") in kinds:
        raise ValueError(
            f"{type(model).__name__} predicts with a fused copy of its weights, which it makes "
            "anew when its settings change. Guard each such copy: model.add_callback("
            '"on_predict_start", lambda predictor: bitmend.protect(predictor.model.model))'
        )


def unwrap(given: object) -> tuple[nn.Module, dict[nn.Module, str]]:
    """The model inside torch's own wrappers, and each wrapper with the prefix that it adds."""
    model = _module_of(given)
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        key = "module"
    elif "_orig_mod" in model._modules:
        key = "_orig_mod"
    else:
        return model, {}
    inner, wrappers = unwrap(getattr(model, key))
    return inner, {model: f"{key}.{next(iter(wrappers.values()), '')}", **wrappers}
