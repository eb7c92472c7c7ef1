"""Workloads in plain PyTorch, and how their memory is measured.

The recorder runs them on PyTorch's CUDA build and the tests run them on gputwin, so they import
neither of those, nor gputwin.
"""
