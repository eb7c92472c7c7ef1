"""NumPy arrays that tell the checks when the host reads or writes them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gputwin._checks.regions import Region
from gputwin._runtime.runtime import RUNTIME

_READING_FUNCTIONS = np.array_equal, np.concatenate, np.copy, np.dot, np.stack, np.where


def _touched(value: Any, write: bool = False) -> Any:
    """Report the access, and give a plain array for the work itself."""
    if type(value) in (list, tuple):
        return type(value)(_touched(item, write) for item in value)
    if not isinstance(value, WatchedArray):
        return value
    plain = np.asarray(value)
    if plain.size and RUNTIME.initialized:
        RUNTIME.session().monitor.touch_pinned(_region(plain), write)
    return plain


def _region(array: NDArray[Any]) -> Region:
    steps = [(s, n) for s, n in zip(array.strides, array.shape, strict=True) if s and n > 1]
    start = array.ctypes.data + sum(stride * (count - 1) for stride, count in steps if stride < 0)
    return Region(0, start, array.itemsize, sorted((abs(stride), count) for stride, count in steps))


def _method(name: str, write: bool = False) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(_touched(self, write), name)(*args, **kwargs)


class WatchedArray(np.ndarray[Any, Any]):
    """Taking a view is no access. Index arrays, and code that takes the buffer, are not seen."""

    def __getitem__(self, index: Any) -> Any:
        result = super().__getitem__(index)
        if not isinstance(result, np.ndarray):
            _touched(self._view_at(index))
        return result

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, _touched(value))
        _touched(self._view_at(index), write=True)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if out := options.get("out"):
            options["out"] = _touched(out, write=True)
        if "where" in options:
            options["where"] = _touched(options["where"])
        result = getattr(ufunc, method)(*_touched(inputs), **options)
        return out[0] if out and len(out) == 1 else result

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.copyto:
            args = *_touched(args[:1], write=True), *_touched(args[1:])
        elif function in _READING_FUNCTIONS:
            args = _touched(args)
        return super().__array_function__(function, types, args, kwargs)

    def _view_at(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        whole = any(part is ... for part in parts)
        return super().__getitem__(parts if whole else (*parts, ...))


for _name in "__repr__", "__str__", "__float__", "astype", "copy", "item", "tobytes", "tolist":
    setattr(WatchedArray, _name, _method(_name))
for _name in "fill", "sort":
    setattr(WatchedArray, _name, _method(_name, write=True))
