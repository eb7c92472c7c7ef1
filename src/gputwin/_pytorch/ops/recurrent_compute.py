"""Computing cuDNN's recurrent layers and their gradients with the CPU's."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gputwin._pytorch.ops import recurrent_spaces, tf32
from gputwin._pytorch.ops.rules import Target, require

_LAYERS = "rnn_relu", "rnn_tanh", "lstm", "gru"  # By cuDNN's mode.
_MOST_GRAPHS, _MOST_ELEMENTS = 256, 1 << 26
_SEED_BITS = 32


class _Graph(NamedTuple):
    leaves: list[Tensor]  # Copies of the input, the states and the weights.
    results: list[Tensor]
    elements: int  # Roughly what it holds.


class _Graphs:
    """Those of the latest forward passes. For any other, the backward pass computes it again."""

    def __init__(self) -> None:
        self._kept: dict[int, _Graph] = {}
        self._numbers, self._lock = itertools.count(), threading.Lock()

    def keep(self, graph: _Graph) -> int:
        with self._lock:
            self._kept[number := next(self._numbers) % (1 << 30) + 1] = graph
            sizes = [kept.elements for kept in self._kept.values()]
            while len(sizes) > _MOST_GRAPHS or sum(sizes) > _MOST_ELEMENTS:
                del self._kept[next(iter(self._kept))], sizes[0]
            return number

    def take(self, number: int) -> _Graph | None:
        with self._lock:
            return self._kept.pop(number, None)


_GRAPHS = _Graphs()


class Network(NamedTuple):
    """The options of `_cudnn_rnn` and its backward pass, by their names in the schemas."""

    weight_stride0: int
    weight_buf: Tensor | None
    mode: int
    hidden_size: int
    proj_size: int
    num_layers: int
    batch_first: bool
    dropout: float
    train: bool
    bidirectional: bool
    batch_sizes: list[int]
    dropout_state: Tensor | None

    def forward(
        self, target: Target, x: Tensor, weights: list[Tensor], states: list[Tensor], seed: int
    ) -> tuple[list[Tensor], int]:
        """The output and the final states, and a number that `gradients` needs."""
        seed %= 1 << _SEED_BITS
        if x.is_meta:
            return self._shapes(x, weights, states), 0
        is_small = self._graph_size(x, weights) <= _MOST_ELEMENTS // 2
        if not (self.train and torch.is_grad_enabled() and is_small):
            x, *weights = self._operands(target, x, weights, lambda unrounded: unrounded)
            return self._run(target, x, weights, states, seed), seed
        graph = self._differentiable(target, x, weights, states, seed)
        return [own.detach() for own in graph.results], _GRAPHS.keep(graph) << _SEED_BITS | seed

    def gradients(
        self,
        target: Target,
        x: Tensor,
        weights: list[Tensor],
        states: list[Tensor],
        number: int,
        grads: Sequence[Tensor | None],
    ) -> list[Tensor]:
        """Of the input, the states and the weights."""
        if x.is_meta:
            return [tensor.new_empty(tensor.shape) for tensor in (x, *states, *weights)]
        kept, seed = divmod(number, 1 << _SEED_BITS)
        graph = _GRAPHS.take(kept) or self._differentiable(target, x, weights, states, seed)
        given = zip(graph.results, grads, strict=False)
        with _autograd():
            seeds = [torch.zeros_like(result) if grad is None else grad for result, grad in given]
            return list(torch.autograd.grad(graph.results, graph.leaves, seeds))

    def _differentiable(
        self, target: Target, x: Tensor, weights: list[Tensor], states: list[Tensor], seed: int
    ) -> _Graph:
        with _autograd():
            x, *weights = self._operands(target, x, weights, Tensor.clone)
            states = [state.clone() for state in states]
            leaves = [tensor.requires_grad_() for tensor in (x, *states, *weights)]
            results = self._run(target, x, weights, states, seed)
        return _Graph(leaves, results, self._graph_size(x, weights))

    def _graph_size(self, x: Tensor, weights: list[Tensor]) -> int:
        """The weights are copied, and each step of each layer saves its gates."""
        steps: int = x.shape[:-1].numel() * self.num_layers * (1 + self.bidirectional)
        return sum(int(weight.numel()) for weight in weights) + 8 * steps * self.hidden_size

    def _run(
        self, target: Target, x: Tensor, weights: list[Tensor], states: list[Tensor], seed: int
    ) -> list[Tensor]:
        """Layer by layer, since the CPU's own dropout would draw from the CPU's generator."""
        in_tf32 = self._uses_tf32(target, x)
        directions, per_layer = 1 + self.bidirectional, len(weights) // self.num_layers
        biased = per_layer // directions >= 4
        generator = torch.Generator("cpu").manual_seed(seed)
        finals = []
        for layer in range(self.num_layers):
            if layer and self.train and self.dropout:
                keep = 1 - self.dropout
                mask = x.new_empty(x.shape).bernoulli_(keep, generator=generator)
                x = x * (mask / keep if keep else mask)
            if layer and in_tf32:
                x = tf32.Rounded.apply(x)
            own = [state[layer * directions : (layer + 1) * directions] for state in states]
            state = own if len(own) == 2 else own[0]
            rest = (
                weights[layer * per_layer : (layer + 1) * per_layer],
                biased,
                1,
                0.0,
                self.train,
                self.bidirectional,
            )
            step = getattr(torch._VF, _LAYERS[self.mode])
            if self.batch_sizes:
                x, *final = step(x, torch.tensor(self.batch_sizes, device="cpu"), state, *rest)
            else:
                x, *final = step(x, state, *rest, self.batch_first)
            finals.append(final)
        return [x, *map(torch.cat, zip(*finals, strict=True))]

    def _shapes(self, x: Tensor, weights: list[Tensor], states: list[Tensor]) -> list[Tensor]:
        """PyTorch's own would go through every step of the sequence."""
        features = weights[0].shape[-1]
        require(x.shape[-1] == features, f"Expected {features} input features, got {x.shape[-1]}")
        width = (self.proj_size or self.hidden_size) * (1 + self.bidirectional)
        return [x.new_empty(*x.shape[:-1], width), *(s.new_empty(s.shape) for s in states)]

    def _uses_tf32(self, target: Target, x: Tensor) -> bool:
        return x.numel() > x.shape[-1] and tf32.applies(target, target.flags.tf32_rnns, x)

    def _operands(
        self, target: Target, x: Tensor, weights: list[Tensor], keep: Callable[[Tensor], Tensor]
    ) -> list[Tensor]:
        """The input and the weights, each rounded to TF32 or else passed through `keep`.

        The inputs of all steps are multiplied at once. For the hidden state, a persistent kernel
        or a batch of one leaves float32 as it is.
        """
        if not self._uses_tf32(target, x):
            return [keep(tensor) for tensor in (x, *weights)]
        layer = recurrent_spaces.describe(x, x.dtype, self._asdict())
        all_ = layer.batch > 1 and not recurrent_spaces.is_persistent(target, layer)
        return [tf32.rounded(x)] + [
            tf32.rounded(weight)
            if n % self.weight_stride0 == 0 or (all_ and weight.dim() == 2)
            else keep(weight)
            for n, weight in enumerate(weights)
        ]


@contextlib.contextmanager
def _autograd() -> Iterator[None]:
    """Differentiate inside a kernel, unseen by the program's hooks on saved tensors."""
    keys = torch._C.DispatchKey
    with (
        torch.inference_mode(False),
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        yield
