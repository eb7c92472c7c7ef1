"""All that gputwin knows of CUDA's operators, in one module for each family.

`rules/` is the language in which a family declares its facts, `registry.py` checks them against the
installed torch, and `registration.py` turns them into kernels for the dispatcher.
"""
