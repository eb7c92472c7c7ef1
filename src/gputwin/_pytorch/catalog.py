"""Which operators have a CUDA kernel, read from the list that every torch wheel ships.

The CPU wheel's dispatcher cannot tell, and an operator that CUDA lacks has to fail here too.
"""

import importlib.resources
from typing import Any, NamedTuple

import torch

KEYS = "CUDA", "SparseCUDA", "SparseCsrCUDA", "NestedTensorCUDA", "QuantizedCUDA"


class Entry(NamedTuple):
    name: str  # With its overload, as in "add.Tensor".
    keys: list[str]
    same_device: bool  # Its generated wrapper insists on one device for all tensors.
    structured: bool  # It has a meta function, which works out shapes apart from computing.
    delegate: str  # The out= operator that it calls, if it is structured and functional.
    signature: str  # What its functional, in-place and out= forms share.
    depends_on_data: bool  # The shape or the value of its result depends on data.
    pointwise: bool

    @property
    def inputs(self) -> list[str]:
        """The names of its arguments, less those for `out=`."""
        return self.signature.partition("(")[2].removesuffix(")").split(",")


def read_installed() -> list[Entry]:
    import yaml

    path = importlib.resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    functions = {f["func"].split("(")[0]: f for f in yaml.load(path.read_bytes(), loader)}
    entries = [_entry(name, function, functions) for name, function in functions.items()]
    return [entry for entry in entries if entry.keys]


def _keys(function: dict[str, Any]) -> set[str]:
    keys = {key.strip() for group in function.get("dispatch", ()) for key in group.split(",")}
    return keys | {"CUDA"} if "ufunc_inner_loop" in function else keys


def _entry(name: str, function: dict[str, Any], functions: dict[str, Any]) -> Entry:
    delegate, keys = function.get("structured_delegate", ""), _keys(function)
    inherits = bool(delegate) and "CUDA" in _keys(functions[delegate])
    base = name.partition(".")[0]
    schema = torch._C.parse_schema(function["func"])
    inputs = ",".join(argument.name for argument in schema.arguments if not argument.is_out)
    tags = str(function.get("tags", ""))
    return Entry(
        name=name,
        keys=[key for key in KEYS if key in keys or (key == "CUDA" and inherits)],
        same_device=function.get("device_check") != "NoCheck",
        structured=inherits or function.get("structured", False),
        delegate=delegate if inherits and not base.endswith("_") else "",
        signature=f"{base.rstrip('_')}({inputs})",
        depends_on_data="dynamic_output_shape" in tags or "data_dependent_output" in tags,
        pointwise="pointwise" in tags,
    )
