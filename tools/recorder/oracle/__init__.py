"""The oracle: PyTorch's CUDA wheel on a stand-in driver, which needs no GPU."""
