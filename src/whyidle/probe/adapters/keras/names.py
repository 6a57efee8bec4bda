"""Finds things in Keras without depending on where a version keeps them."""

import inspect
from typing import Any, Dict, List, Tuple


def defining_class(kind: type, method: str) -> type:
    """A method put on a subclass instead makes load_model think that the job overrode it."""
    return next(each for each in kind.__mro__ if method in vars(each))


def by_name(function: Any, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> Dict[str, Any]:
    """The arguments of a method, without its instance."""
    return dict(zip(list(inspect.signature(function).parameters)[1:], args), **kwargs)


def all_layers(model: Any) -> List[Any]:
    if hasattr(model, "_flatten_layers"):
        found = list(model._flatten_layers())
    else:
        inner = getattr(model, "_layers", [])
        found = [*inner, *(layer for each in inner for layer in all_layers(each))]
    return [layer for layer in found if layer is not model and hasattr(layer, "trainable")]
