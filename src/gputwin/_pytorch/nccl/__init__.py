"""The `nccl` backend of `torch.distributed`, carried by gloo."""
