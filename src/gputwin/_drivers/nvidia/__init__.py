"""Real GPUs, through `cuda-bindings` and NVML."""
