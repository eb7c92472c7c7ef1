"""PyTorch's caching allocators, for device memory and for pinned host memory.

`setup.py` compiles these modules with mypyc, so run `make build` after editing one.
"""
