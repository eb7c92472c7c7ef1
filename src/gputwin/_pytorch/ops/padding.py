"""Reflection and replication padding."""

from torch import Tensor

from gputwin._pytorch.ops import limits
from gputwin._pytorch.ops.rules import Family, Target

family = Family()


family.ignores(
    ["self"], *(f"{kind}_pad{n}d_backward" for kind in ("reflection", "replication") for n in "123")
)

family.contiguous_results(
    *("reflection_pad2d.default", "reflection_pad2d_backward.default"),
    *("reflection_pad3d.out", "reflection_pad3d_backward.grad_input"),
    *("replication_pad2d.out", "replication_pad2d_backward.default"),
    *("replication_pad3d.out", "replication_pad3d_backward.default"),
)
family.scratch_copies(
    ["self"], "reflection_pad1d.out", "reflection_pad2d.default", "reflection_pad3d.out"
)
family.scratch_copies(
    ["grad_output"], "reflection_pad1d_backward.grad_input", "reflection_pad2d_backward.default"
)
for _name in "replication_pad1d", "replication_pad2d", "replication_pad3d":
    family.nondeterministic(f"{_name}_backward_cuda", f"{_name}_backward")
for _name in "reflection_pad1d", "reflection_pad3d":
    family.nondeterministic(f"{_name}_backward_out_cuda", f"{_name}_backward")


@family.launch_limits("reflection_pad1d.out", "reflection_pad2d", "reflection_pad3d.out")
@family.launch_limits("replication_pad2d.out")
@family.launch_limits("reflection_pad3d_backward.grad_input", rename={"self": "grad_output"})
def _pad_limits(self: Tensor) -> None:
    limits.require_32_bit_indices("input", self)


@family.launch_limits("reflection_pad1d_backward.grad_input")
def _reflection_backward_limits(target: Target, grad_output: Tensor) -> None:
    if target.profile.limits.reflection_pad1d_backward:
        limits.require_32_bit_indices("input", grad_output)
        limits.require_grid("reflection padding", y=max(grad_output.shape[:-1], default=1))


@family.launch_limits("replication_pad2d_backward", "replication_pad3d_backward")
def _replication_backward_limits(grad_output: Tensor, self: Tensor) -> None:
    limits.require_32_bit_indices("input", self)
    limits.require_32_bit_indices("output gradient", grad_output)


family.cost_of_one_pass("resample", "reflection_pad*", "replication_pad*")
