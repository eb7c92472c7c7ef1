"""The operators of `torch.distributed`. `integrations/nccl` is the backend that they call."""

from gputwin._pytorch.ops.rules import Family

family = Family()

# These only pass their tensors on to a process group.
family.namespace("c10d::")
family.namespace("_c10d_functional")
family.namespace("_dtensor::")

family.generic_namespace("fsdp::")  # FSDP2's copies into and out of its flat buffers.

family.namespace("symm_mem", refused_as="symmetric memory")
