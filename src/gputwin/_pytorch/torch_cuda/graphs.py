"""The base of `torch.cuda.CUDAGraph`."""

import weakref
from typing import Any

import torch

from gputwin._drivers.protocol import DriverError, Status
from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.errors import unsupported, with_torch_errors
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.patcher import Patcher
from gputwin._runtime import graphs
from gputwin._runtime.allocator.blocks import PoolId
from gputwin.cuda._streams import is_current_stream_capturing


class _WorkspaceOwner:
    """Lives as long as a graph, whose pool may hold its streams' cuBLAS workspaces."""


class _CUDAGraph:
    _graph: graphs.Graph
    _generators: dict[int, object]

    def __new__(cls, keep_graph: bool = False, num_rng_states: int = 8) -> Any:
        graph = super().__new__(cls)
        graph._graph, graph._generators = graphs.Graph(num_rng_states), {}
        return graph

    @with_torch_errors
    def capture_begin(self, pool: PoolId | None = None, capture_error_mode: str = "global") -> None:
        torch.cuda._lazy_init()
        BRIDGE.session()
        if self._graph.handle:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. To capture a new graph, "
                f"{BRIDGE.profile.graphs.second_capture_advice}."
            )
        self._graph.begin(pool, capture_error_mode)
        assert self._graph.capture
        self.register_generator_state(native.default_generator(torch.cuda.current_device()))
        self._graph.capture.generators = self._generators

    @with_torch_errors
    def capture_end(self) -> None:
        capture = self._graph.capture
        if capture is None:
            text = BRIDGE.profile.graphs.end_without_capture
            raise RuntimeError(text) if text else DriverError(Status.ILLEGAL_STATE)
        if capture.streams and BRIDGE.profile.blas.freed_with_graph:
            owner = capture.kept["workspaces"] = _WorkspaceOwner()
            weakref.finalize(
                owner, BRIDGE.blas_workspaces.free, list(capture.streams)
            ).atexit = False
        del capture
        self._graph.end()

    # From torch 2.14 on, the subclass ends a capture in steps. The first does it all here.
    capture_end_pre = capture_end

    def capture_end_post(self) -> None:
        pass

    def instantiate(self) -> None:
        if not self._graph.handle:
            raise RuntimeError("capture_end() must have been called before calling instantiate")

    @property
    def _has_graph_exec(self) -> bool:
        return bool(self._graph.handle)

    @with_torch_errors
    def replay(self) -> None:
        if not self._graph.handle:
            raise RuntimeError(BRIDGE.profile.graphs.replay_without_capture)
        self._graph.replay()

    @with_torch_errors
    def reset(self) -> None:
        self._graph.reset()

    def pool(self) -> PoolId:
        return self._graph.pool()

    def pools(self) -> list[PoolId]:
        return [self._graph.pool()]

    def register_generator_state(self, generator: torch.Generator) -> None:
        self._generators[native.generator_state(generator)] = generator.graphsafe_get_state()

    def _get_rng_state_buffers(self) -> list[Any]:
        """The subclass would keep these alive, which the runtime's graph does itself."""
        return []

    enable_debug_mode = debug_dump = unsupported("dumping CUDA graphs")
    raw_cuda_graph = raw_cuda_graph_exec = unsupported("raw handles of CUDA graphs")
    set_raw_cuda_graph_exec = raw_cuda_graph
    get_currently_capturing_graph = _retain_pool = unsupported("conditional nodes of CUDA graphs")
    begin_capture_to_if_node = begin_capture_to_while_node = _retain_pool


def apply(patcher: Patcher) -> None:
    patcher.provide(_CUDAGraph=_CUDAGraph, _graph_pool_handle=graphs.new_pool_id)
    patcher.provide_functions(isCurrentStreamCapturing=is_current_stream_capturing)
    module = torch.cuda.graphs
    patcher.replace(module, "_graph_pool_handle", graphs.new_pool_id)
    patcher.replace(
        module, "_cuda_isCurrentStreamCapturing", torch._C._cuda_isCurrentStreamCapturing
    )
    patcher.rebase(module, "CUDAGraph", _CUDAGraph)
