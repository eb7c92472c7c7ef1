"""`flash_attn.losses.cross_entropy` and its Triton kernels, which make no copy of the logits."""

from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.errors import unsupported
from gputwin._pytorch.integrations.flash_attn.caveats import note_use
from gputwin._pytorch.integrations.flash_attn.operators import maybe_contiguous
from gputwin._pytorch.integrations.host_kernel import launch

__all__ = ["CrossEntropyLoss", "cross_entropy_loss"]


class _CrossEntropy(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        labels: Tensor,
        smoothing: float,
        scale: float,
        z_scale: float,
        ignored: int,
        inplace: bool,
    ) -> tuple[Tensor, Tensor]:
        logits = maybe_contiguous(logits)
        losses, sums, z_losses = (logits.new_empty(len(logits), dtype=torch.float32) for _ in "123")

        def kernel(logits: Tensor, labels: Tensor, losses: Any, sums: Any, z_losses: Any) -> None:
            scaled = logits.float() * scale
            sums.copy_(scaled.logsumexp(-1))
            z_losses.copy_(z_scale * sums.square()).masked_fill_(labels == ignored, 0)
            plain = torch.nn.functional.cross_entropy(
                scaled,
                labels.long(),
                ignore_index=ignored,
                reduction="none",
                label_smoothing=smoothing,
            )
            losses.copy_(plain + z_losses)

        launch("cross_entropy_fwd_kernel", kernel, [logits, labels], [losses, sums, z_losses])
        ctx.save_for_backward(logits, labels, sums)
        ctx.mark_non_differentiable(z_losses)
        ctx.options = smoothing, scale, z_scale, ignored, inplace
        return losses, z_losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
        (logits, labels, sums), (smoothing, scale, z_scale, ignored, inplace) = (
            ctx.saved_tensors,
            ctx.options,
        )
        result = logits if inplace else torch.empty_like(logits)

        def kernel(logits: Tensor, labels: Tensor, sums: Tensor, grad: Tensor, result: Any) -> None:
            counted, sums = labels != ignored, sums[:, None]
            slopes = (logits.float() * scale - sums).exp_().mul_(1 + 2 * z_scale * sums)
            slopes -= smoothing / logits.shape[1]
            slopes[counted, labels[counted]] -= 1 - smoothing
            result.copy_(slopes.mul_(torch.where(counted, grad * scale, 0)[:, None]))

        launch("cross_entropy_bwd_kernel", kernel, [logits, labels, sums, grad], [result])
        return result, *[None] * 6


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: Any = None,
) -> Any:
    """The loss and the z-loss of each row."""
    note_use()
    split = process_group is not None and process_group.size() > 1
    if split or precomputed_lse is not None:
        unsupported("process_group or precomputed_lse without the flash_attn package")()
    assert logits.dim() == 2 and labels.shape == logits.shape[:1]
    options = label_smoothing, logit_scale, lse_square_scale, ignore_index, inplace_backward
    return _CrossEntropy.apply(logits, labels, *options)


class CrossEntropyLoss(torch.nn.Module):  # type: ignore[misc]
    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        inplace_backward: bool = False,
        process_group: Any = None,
        return_z_loss: bool = False,
    ) -> None:
        super().__init__()
        if reduction not in ("mean", "none", "sum"):
            raise NotImplementedError("Only support reduction = 'mean' or 'none' or 'sum'")
        self.ignore_index, self.reduction, self.return_z_loss = (
            ignore_index,
            reduction,
            return_z_loss,
        )
        self._scales = label_smoothing, logit_scale, lse_square_scale
        self._options = inplace_backward, process_group

    def forward(self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None) -> Any:
        options = *self._scales, self.ignore_index, *self._options
        both = cross_entropy_loss(input, target, precomputed_lse, *options)
        loss, z_loss = (self._reduced(losses, target) for losses in both)
        return (loss, z_loss) if self.return_z_loss else loss

    def _reduced(self, losses: Tensor, target: Tensor) -> Tensor:
        if self.reduction == "mean":
            return losses.sum() / (target != self.ignore_index).sum()
        return losses.sum() if self.reduction == "sum" else losses
