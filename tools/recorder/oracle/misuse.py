"""How a line of `misuse.txt` ends, in a process that has not initialized CUDA."""

import warnings

import torch

from probes.scope import evaluate

_STACK_FOLLOWS = "CUDA call was originally invoked at:\n\n"


def outcome(prelude, code):
    scope = {"torch": torch}
    exec(prelude, scope)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = {"returns": repr(evaluate(code, scope))}
        except Exception as error:
            result = _describe(error)
    if caught:
        result["warnings"] = [f"{each.category.__name__}: {each.message}" for each in caught]
    return {"code": code} | result


def _describe(error):
    result = {
        "raises": type(error).__name__,
        "bases": [base.__name__ for base in type(error).__mro__[1:-3]],
        "message": "".join(str(error).partition(_STACK_FOLLOWS)[:2])[:1200],
    }
    if earlier := error.__context__:
        result["while_handling"] = f"{type(earlier).__name__}: {str(earlier)[:600]}"
    if str(error).startswith("CUDA error:"):  # Only the words around the code are PyTorch's.
        result["code_chosen_by_standin"] = True
    return result
