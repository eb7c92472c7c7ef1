"""The operators of `torch.distributed`. `integrations/nccl` is the backend that they call."""

from gputwin._pytorch.ops.rules import Family

family = Family()

# These only pass their tensors on to a process group.
family.namespace("c10d::")
family.namespace("_c10d_functional")
family.namespace("_dtensor::")

family.namespace("symm_mem", refused_as="symmetric memory")
