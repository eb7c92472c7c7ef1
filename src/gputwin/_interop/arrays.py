"""NumPy arrays over raw addresses."""

from typing import Any, cast

import numpy as np
from numpy.typing import NDArray


def dtype_named(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes

        return cast("np.dtype[Any]", np.dtype(ml_dtypes.bfloat16))
    return np.dtype(name)


class _Bytes:
    def __init__(self, address: int, size: int, owner: object, writable: bool) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (address or id(self), not writable),  # NumPy will not have a null pointer.
        }


def view(
    address: int, count: int, dtype: np.dtype[Any], owner: object, writable: bool = True
) -> NDArray[Any]:
    """An array that keeps `owner` alive. Making it reads nothing, so the address may be a GPU's."""
    return np.asarray(_Bytes(address, count * dtype.itemsize, owner, writable)).view(dtype)
