"""How the bridge's parts report caveats, and raise errors as PyTorch's own."""

import functools
from collections.abc import Callable
from typing import NoReturn, ParamSpec, TypeVar

import torch

from gputwin._drivers.protocol import DriverError
from gputwin._pytorch.bridge import BRIDGE
from gputwin._runtime.allocator.stacks import Stacks
from gputwin._runtime.errors import OutOfMemoryError
from gputwin._runtime.places import users_line
from gputwin._runtime.runtime import RUNTIME

P = ParamSpec("P")
T = TypeVar("T")
_STACKS = Stacks()


def caveat(text: str, unit: str = "") -> None:
    RUNTIME.record.caveat(text, unit)


def users_place() -> str:
    """The line of the program that is running, as a caveat names it."""
    return users_line(_STACKS.current().frames())


def translate_error(error: BaseException) -> BaseException:
    """The runtime's error, as the type that PyTorch would raise."""
    translated: BaseException
    if isinstance(error, OutOfMemoryError):
        for observer in BRIDGE.out_of_memory_observers if error._facts else ():
            observer(*error._facts)
        translated = torch.OutOfMemoryError(str(error))
    elif isinstance(error, DriverError):
        translated = torch.AcceleratorError(f"{error}{BRIDGE.profile.cuda_error_advice}")
        translated.error_code = error.error_code  # type: ignore[attr-defined]
    else:
        return error
    return translated


def with_torch_errors(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def translating(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except (OutOfMemoryError, DriverError) as error:
            translated = [translate_error(error)]
        # Raised out here, its traceback still shows the error that the program was handling, such
        # as the one that spoiled a capture. No variable keeps it, since that would be a cycle.
        raise translated.pop()

    return translating


def unsupported(feature: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"gputwin does not support {feature} on its virtual GPUs")

    return refuse
