"""Moving and reducing flat host tensors between ranks, over gloo or PyTorch's fake group."""

import collections
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

_Op = c10d.ReduceOp


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8)


class Transport:
    """Sends never block, as on a GPU. All else returns when it is done, or gives a `wait`."""

    def __init__(self, group: Any, rank: int, size: int) -> None:
        self.group, self.rank, self.size = group, rank, size
        self.is_fake = isinstance(group, c10d.FakeProcessGroup)
        self._sends: collections.deque[Any] = collections.deque()
        self._to_self: collections.deque[Tensor] = collections.deque()

    def reduced(self, tensor: Tensor, op: Any) -> Tensor:
        kind, narrow = op.op, tensor.is_floating_point() and tensor.element_size() < 4
        total = tensor.to(torch.float32 if narrow else tensor.dtype, copy=True)
        options: Any = c10d.AllreduceOptions()
        if kind == _Op.PREMUL_SUM:
            factor = op.__getstate__()[1]
            total *= factor.item() if isinstance(factor, Tensor) else factor
        elif tensor.dtype == torch.bool:
            total, options.reduceOp = _bytes(total), _Op.MAX if kind == _Op.SUM else op
        elif kind != _Op.AVG:
            options.reduceOp = op
        self.group.allreduce([total], options).wait()
        if kind == _Op.AVG and not self.is_fake:
            total.div_(self.size, rounding_mode=None if total.is_floating_point() else "trunc")
        return total

    def broadcast(self, tensor: Tensor, root: int) -> None:
        options = c10d.BroadcastOptions()
        options.rootRank = root
        self.group.broadcast([_bytes(tensor)], options).wait()

    def gather(self, outputs: list[Tensor], tensor: Tensor) -> None:
        if len({output.numel() for output in outputs}) == 1:
            self.group.allgather([list(map(_bytes, outputs))], [_bytes(tensor).clone()]).wait()
            return
        outputs[self.rank].copy_(tensor)
        for root, output in enumerate(outputs):
            self.broadcast(output, root)

    def exchange(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        """Rank i's output j gets rank j's input i. Empty ones stand for no message."""
        outputs, inputs = list(map(_bytes, outputs)), list(map(_bytes, inputs))
        received, sent = (list(map(len, parts)) for parts in (outputs, inputs))
        whole = inputs[0].new_zeros(sum(received))
        self.group.alltoall_base(whole, torch.cat(inputs), received, sent).wait()
        for output, part in zip(outputs, whole.split(received), strict=True):
            output.copy_(part)

    def send(self, tensor: Tensor, peer: int) -> None:
        copy = _bytes(tensor).clone()
        if peer == self.rank:
            self._to_self.append(copy)
            return
        self._sends.append(self.group.send([copy], peer, 0))
        if len(self._sends) > 256:  # gloo tells that a send has ended only by waiting for it.
            self._sends.popleft().wait()

    def receive(self, tensor: Tensor, peer: int) -> Any:
        if peer == self.rank:
            return lambda: _bytes(tensor).copy_(self._to_self.popleft())
        return self.group.recv([_bytes(tensor)], peer, 0).wait

    def flush(self) -> None:
        while self._sends:
            self._sends.popleft().wait()
