"""The GPU, and the software that a recording was made with."""

import ctypes
import importlib.metadata
import importlib.util
import platform

import torch

from probes.models import MODELS

_PACKAGES = "bitsandbytes", "liger-kernel", "peft", "timm", "torchvision", "transformers", "triton"

# From cuDNN's cudnn_graph.h.
_DEVICEPROP_DESCRIPTOR = 38
_ATTR_DEVICEPROP_HANDLE, _ATTR_DEVICEPROP_JSON_REPRESENTATION = 2701, 2702
_TYPE_HANDLE, _TYPE_CHAR = 0, 24


def describe():
    card = torch.cuda.get_device_properties(0)
    free, total = torch.cuda.mem_get_info()
    installed = {
        each.name.lower().replace("_", "-"): each for each in importlib.metadata.distributions()
    }
    return {
        "name": card.name,
        "capability": [card.major, card.minor],
        "memory": total,
        "overhead": total - free,
        "gpus": torch.cuda.device_count(),
        "properties": repr(card),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
        "python": platform.python_version(),
        "packages": {name: installed[name].version for name in _PACKAGES if name in installed},
        "models": list(MODELS),
    }


def cudnn_device():
    """cuDNN's own description of the GPU, from which its heuristics can answer with no GPU."""
    folder = importlib.util.find_spec("nvidia.cudnn").submodule_search_locations[0]
    library = ctypes.CDLL(f"{folder}/lib/libcudnn.so.9")

    def call(name, *arguments):
        if status := getattr(library, name)(*arguments):
            raise RuntimeError(f"{name} failed with status {status}")

    handle, descriptor, length = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int64()
    text = ctypes.create_string_buffer(8192)
    call("cudnnCreate", ctypes.byref(handle))
    call("cudnnBackendCreateDescriptor", _DEVICEPROP_DESCRIPTOR, ctypes.byref(descriptor))
    call(
        "cudnnBackendSetAttribute",
        *(descriptor, _ATTR_DEVICEPROP_HANDLE, _TYPE_HANDLE),
        *(ctypes.c_int64(1), ctypes.byref(handle)),
    )
    call("cudnnBackendFinalize", descriptor)
    call(
        "cudnnBackendGetAttribute",
        *(descriptor, _ATTR_DEVICEPROP_JSON_REPRESENTATION, _TYPE_CHAR),
        *(ctypes.c_int64(len(text)), ctypes.byref(length), text),
    )
    return text.value.decode()
