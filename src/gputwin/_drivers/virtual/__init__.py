"""GPUs made of host memory."""
