"""Finding races from the order of work, never from its timing. Only the runtime feeds this.

`setup.py` compiles `order`, `regions` and `history` with the allocator.
"""
