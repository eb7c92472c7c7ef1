"""Sparse tensors."""

from gputwin._pytorch.ops.rules import Family

family = Family()

family.synchronizes("_to_sparse", "_to_sparse_csr", "_to_sparse_csc")
family.synchronizes("_to_sparse_bsr", "_to_sparse_bsc")
family.mixed_devices("copy_sparse_to_sparse_", "resize_as_sparse_", exempt=None)
