"""The virtual cards as NVIDIA's management tools show them: NVML and `nvidia-smi`."""
