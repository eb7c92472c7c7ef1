"""The bridge that makes PyTorch's `cuda` device the virtual driver's."""
