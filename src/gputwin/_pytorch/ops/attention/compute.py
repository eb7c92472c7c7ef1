"""Attention and its gradients on the host, for tensors of (batch, head, position, feature)."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gputwin._pytorch.layouts import last_dim_contiguous
from gputwin._pytorch.ops.sampling import dropout

aten = torch.ops.aten

_SCORES_AT_ONCE = 1 << 19
_LOG2_E = 1 / math.log(2)  # The CPU's `exp` is slow for -inf, and its `exp2` is not.


def seed_number(seed: Tensor, needed: object = True) -> int:
    """A seed's value, or 0 when it is not needed or the kernel is given meta tensors."""
    return int(seed) if needed and not seed.is_meta else 0


class _Part(NamedTuple):
    """Of some samples, in float32, with a key and a value for each of the query's heads."""

    samples: slice
    query: Tensor
    key: Tensor
    value: Tensor
    scores: Tensor


class Problem(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    causal: bool  # Position i sees the keys up to i.
    scale: float | None
    dropout: float
    seed: int
    softcap: float = 0.0  # If positive, scores are squashed into that range before the bias.

    def forward(self) -> tuple[Tensor, Tensor]:
        """The result and the log of each row's sum, both in float32."""
        if self.query.is_meta or not self.key.shape[2]:
            rows = self.query.shape[:3]
            return self._zeros(*rows, self.value.shape[3]), self._zeros(*rows)
        if self._suits_cpu_kernel():
            return torch._scaled_dot_product_flash_attention_for_cpu(  # type: ignore[no-any-return]
                *self._wide(), 0.0, self.causal, attn_mask=self._wide_bias(), scale=self.scale
            )
        results, sums = [], []
        for part in self._parts():
            weights, peaks = part.scores.softmax(-1), part.scores.amax(-1)
            log_sums = peaks - weights.amax(-1).log_()
            if self.bias is not None and (is_blind := peaks.isneginf()).any():
                weights[is_blind] = log_sums[is_blind] = 0  # A row that sees nothing gives zeros.
            results.append(self._dropped(weights, part.samples)[0] @ part.value)
            sums.append(log_sums)
        return joined(results, 0), joined(sums, 0)

    def backward(
        self, grad: Tensor, out: Tensor, log_sums: Tensor, with_bias_grad: bool = False
    ) -> list[Tensor]:
        """The float32 gradients of the query, the key and the value, and if asked of the bias."""
        if self.query.is_meta:
            shapes = [tensor.shape for tensor in self[:3]]
            shapes += [(*self.query.shape[:3], self.key.shape[2])] * with_bias_grad
            return [self._zeros(*shape) for shape in shapes]
        grad = grad.float()
        if self._suits_cpu_kernel() and not with_bias_grad:
            given = (
                last_dim_contiguous(grad),
                *self._wide(),
                last_dim_contiguous(out.float()),
                log_sums,
            )
            return list(
                aten._scaled_dot_product_flash_attention_for_cpu_backward(
                    *given, 0.0, self.causal, attn_mask=self._wide_bias(), scale=self.scale
                )
            )
        grads = []
        for samples, query, key, value, scores in self._parts():
            grad_out = grad[samples].contiguous()
            # Ring attention passes the result and the sums of more keys than these.
            weights = scores.sub_(log_sums[samples, ..., None]).mul_(_LOG2_E).exp2_()
            used, mask = self._dropped(weights, samples)
            grad_scores = grad_out @ value.mT
            if mask is not None:
                grad_scores = dropout.backward(grad_scores, mask, 1 / ((1 - self.dropout) or 1))
            grad_scores.sub_((grad_out * out[samples]).sum(-1, keepdim=True)).mul_(weights)
            capped = grad_scores
            if self.softcap > 0:
                capped = grad_scores * (1 - (self._scores(query, key) / self.softcap).square_())
            grad_key, grad_value = (
                _summed_over_groups(own, like.shape[1])
                for own, like in ((capped.mT @ query, self.key), (used.mT @ grad_out, self.value))
            )
            scaled = (capped @ key).mul_(self._scale()), grad_key.mul_(self._scale())
            grads.append([*scaled, grad_value, *[grad_scores] * with_bias_grad])
        return [joined(parts, 0) for parts in zip(*grads, strict=True)]

    def _zeros(self, *shape: int) -> Tensor:
        return self.query.new_zeros(shape, dtype=torch.float32)

    def _suits_cpu_kernel(self) -> bool:
        plain = not (self.dropout or self.softcap > 0 or (self.causal and self.bias is not None))
        sized = self.query.numel() and self.key.numel() and self.key.shape == self.value.shape
        return bool(plain and sized)

    def _wide(self) -> list[Tensor]:
        return [last_dim_contiguous(tensor.float()) for tensor in self[:3]]

    def _wide_bias(self) -> Tensor | None:
        if self.bias is None:
            return None
        # A bias is often one matrix, expanded over the batch and the heads.
        stored = self.bias[tuple(slice(None if step else 1) for step in self.bias.stride()[:-2])]
        return stored.float()[(None,) * (4 - stored.dim())]

    def _scale(self) -> float:
        return 1 / math.sqrt(self.query.shape[-1]) if self.scale is None else self.scale

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        scores = (query @ key.mT).mul_(self._scale())
        return scores.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap > 0 else scores

    def _parts(self) -> Iterator[_Part]:
        """A few samples at a time, so that the host never holds all of a large batch's scores."""
        (batch, heads, rows), columns = self.query.shape[:3], self.key.shape[2]
        count, bias = max(_SCORES_AT_ONCE // max(heads * rows * columns, 1), 1), self._wide_bias()
        later = self._zeros(rows, columns).fill_(-math.inf).triu_(1) if self.causal else None
        for samples in (slice(first, first + count) for first in range(0, max(batch, 1), count)):
            query, key, value = (_for_each_head(tensor[samples], heads) for tensor in self[:3])
            scores = self._scores(query, key)
            if bias is not None:
                scores += bias if len(bias) == 1 else bias[samples]
            if later is not None:
                scores += later
            yield _Part(samples, query, key, value, scores)

    def _dropped(self, weights: Tensor, samples: slice) -> tuple[Tensor, Tensor | None]:
        """With the mask, which is the same in the backward pass."""
        if not self.dropout:
            return weights, None
        return dropout.with_own_seed(weights, 1 - self.dropout, self.seed, samples.start)


def _for_each_head(tensor: Tensor, heads: int) -> Tensor:
    own = tensor.shape[1]
    shared = tensor if own == heads else tensor.repeat_interleave(heads // own, 1)
    return shared.to(torch.float32, memory_format=torch.contiguous_format).contiguous()


def _summed_over_groups(grad: Tensor, heads: int) -> Tensor:
    return grad if grad.shape[1] == heads else grad.unflatten(1, (heads, -1)).sum(2)


def joined(parts: Sequence[Tensor], dim: int = 2) -> Tensor:
    """By default, the results for several sequences, end to end."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def window_bias(query: Tensor, key: Tensor, left: int | None, right: int | None) -> Tensor | None:
    """The bias that lets a query see so many keys to each side, with the last two aligned."""
    left, right = (None if side is None or side < 0 else side for side in (left, right))
    if left is None and right is None:
        return None
    rows, columns = query.shape[2], key.shape[2]
    seen = query.new_ones(rows, columns, dtype=torch.bool)
    if right is not None:
        seen.tril_(columns - rows + right)
    if left is not None:
        seen.triu_(columns - rows - left)
    return query.new_zeros(rows, columns, dtype=torch.float32).masked_fill_(~seen, -math.inf)
