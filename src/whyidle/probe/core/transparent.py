"""Wrappers that leave no trace in the job's tracebacks or pickles."""

import functools
import operator
import os
import sys
import types
from typing import Any, Callable

PROBE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep

Function = Callable[..., Any]


def hide_frames(error: BaseException) -> None:
    """Take the probe's frames out of an error that is being handled. A bare `raise` must follow."""
    entry = error.__traceback__
    while entry is not None and entry.tb_frame.f_code.co_filename.startswith(PROBE_FOLDER):
        entry = entry.tb_next
    error.__traceback__ = entry
    if sys.hexversion < 0x030B0000:  # There `raise` takes the traceback from sys.exc_info().
        import ctypes

        parts = [ctypes.py_object(each) for each in (type(error), error, entry)]
        for part in parts:
            ctypes.pythonapi.Py_IncRef(part)  # The next call takes these references over.
        ctypes.pythonapi.PyErr_SetExcInfo(*parts)


def wraps(original: Any, bypass: Callable[[], bool] = bool) -> Callable[[Function], Function]:
    """Like functools.wraps. With `bypass`, a compiler finds nothing here but the original."""

    def decorate(body: Function) -> Function:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if bypass():
                return original(*args, **kwargs)
            try:
                return body(*args, **kwargs)
            except BaseException as error:
                hide_frames(error)
                raise

        return wrapper

    return decorate


class PicklesAsOriginal(functools.partial):  # type: ignore[type-arg]
    """A wrapper that is pickled as the function that it wraps, by cloudpickle and dill too.

    It is a partial, because calling one adds no frame.
    """

    _whyidle_original: Any
    __wrapped__: Any

    def __new__(cls, wrapper: Function, original: Any) -> Any:
        self = super().__new__(cls, wrapper)
        functools.update_wrapper(self, original)
        self._whyidle_original = original
        return self

    def __get__(self, instance: Any, _owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        return operator.getitem, ((self._whyidle_original,), 0)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, _memo: Any) -> Any:
        return self

    def __repr__(self) -> str:
        return repr(self._whyidle_original)
