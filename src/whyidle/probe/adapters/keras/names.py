"""Finds things in Keras without depending on where a version keeps them."""

import inspect
from typing import Any, Dict, List, Tuple


def defining_class(kind: type, method: str) -> type:
    """Return the class to patch. On a subclass, load_model would think the method overridden."""
    return next(each for each in kind.__mro__ if method in vars(each))


def by_name(function: Any, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> Dict[str, Any]:
    """Return the arguments of a method by name, without its instance."""
    return dict(zip(list(inspect.signature(function).parameters)[1:], args), **kwargs)


def steps_per_execution(model: Any) -> int:
    steps = getattr(model, "steps_per_execution", None) or getattr(
        model, "_steps_per_execution", None
    )
    return 1 if steps is None else int(steps if type(steps) is int else steps.numpy())


def all_layers(model: Any) -> List[Any]:
    if hasattr(model, "_flatten_layers"):
        found = list(model._flatten_layers())
    else:
        inner = getattr(model, "_layers", [])
        found = [*inner, *(layer for each in inner for layer in all_layers(each))]
    return [layer for layer in found if layer is not model and hasattr(layer, "trainable")]
