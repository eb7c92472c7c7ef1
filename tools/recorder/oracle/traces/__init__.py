"""Random sequences of allocator calls, with what PyTorch's allocator made of them."""
