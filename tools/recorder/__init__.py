"""Records what PyTorch's CUDA build does, on a stand-in driver or on a real GPU."""
