"""Loss functions and distances."""

from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.ops.reductions import sum_scratch
from gputwin._pytorch.ops.rules import Family, Operator, Scratch, meta_tensor

family = Family()
aten = torch.ops.aten

_NONE, _MEAN = 0, 1  # at::Reduction

family.device_assert(r"Target -?\d+ is out of bounds")
family.device_assert(r"all elements of (input|target) should be between")
family.scratch_copies(["self"], "nll_loss_forward.output", before_results=True)
family.nondeterministic(
    "nll_loss2d_forward_out_cuda_template",
    "nll_loss2d_forward",
    where=lambda reduction: reduction != _NONE,
)


@family.scratch("nll_loss2d_forward")
def _nll_loss2d(scratch: Scratch, self: Tensor, target: Tensor, reduction: int) -> None:
    if reduction != _NONE:
        scratch.contiguous(self, target)


@family.kernel("mse_loss.out", "smooth_l1_loss.out")
def _without_resize_warning(operator: Operator, reduction: int, out: Tensor, **others: Any) -> Any:
    """The CPU's kernels first give `out` the input's shape, and would warn of resizing it."""
    return operator(
        reduction=reduction, out=out if reduction == _NONE else out.resize_(0), **others
    )


@family.scratch("mse_loss.out", "smooth_l1_loss.out", "huber_loss.default")
def _elementwise_loss(scratch: Scratch, self: Tensor, target: Tensor, reduction: int) -> None:
    if reduction != _NONE:
        shape = torch.broadcast_shapes(self.shape, target.shape)
        losses = meta_tensor(shape, torch.result_type(self, target))
        scratch.alloc(losses.nbytes)
        scratch.alloc_results()
        sum_scratch(scratch, losses, None)


@family.kernel("binary_cross_entropy.default")
def _binary_cross_entropy(
    self: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    """`binary_cross_entropy_out_cuda` keeps a reduced loss in the storage that held all terms."""
    terms = aten.binary_cross_entropy(self, target, weight, _NONE)
    if reduction == _NONE:
        return terms
    if not terms.numel():
        return aten.binary_cross_entropy(self, target, weight, reduction)
    return terms.as_strided((), ()).copy_(terms.mean() if reduction == _MEAN else terms.sum())


family.scratch_not_counted("margin losses", "multi_margin_loss", "multilabel_margin_loss_forward")
family.scratch_not_counted(
    "CTC and distance kernels",
    *("_ctc_loss", "_ctc_loss_backward", "_cdist_backward", "_pdist_backward"),
)
family.never_synchronizes("_ctc_loss", "_ctc_loss_backward")
family.nondeterministic("ctc_loss_backward_gpu", "_ctc_loss_backward")
family.mixed_devices("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss", exempt=None)


@family.kernel("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss", on_device=True)
def _use_library_ctc_loss(**arguments: object) -> bool:
    """PyTorch then uses its own CTC kernel, which gives the same loss."""
    return False
