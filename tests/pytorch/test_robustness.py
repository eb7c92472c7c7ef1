"""Whatever strikes during an allocation, the process lives and the books stay exact.

The `_orderly_device` fixture checks the books after each of these.
"""

import gc
import os
import queue
import shutil
import textwrap
import threading
from pathlib import Path

import pytest
import torch
from support import gputwin, output, script

import gputwin as package

TESTS = Path(__file__).parents[1]
MIB = 2**20


def limit_to(size):
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)


@pytest.mark.parametrize(
    "code",
    [
        "x[:, None] * x",
        "torch.arange(2 * 10**7, device='cuda')",
        "torch.empty(0).cuda().resize_(2 * 10**7)",
        "x[None].index_select(0, torch.zeros(4096, dtype=torch.long, device='cuda'))",
        "torch.arange(10**12, device='cuda')",
    ],
)
def test_running_out_of_memory_going_forward_leaves_nothing_behind(code, empty_device):
    x = torch.ones(8192, device="cuda")
    limit_to(32 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        eval(code, {"torch": torch, "x": x})
    assert (x + 1).sum() == 16384
    del x
    gc.collect()
    assert torch.cuda.memory_allocated() == empty_device


def test_running_out_of_memory_going_backward_can_be_retried(empty_device):
    x = torch.ones(4 * MIB, device="cuda", requires_grad=True)
    loss = x.sin().sum()
    limit_to(2 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        loss.backward(retain_graph=True)
    torch.cuda.set_per_process_memory_fraction(1.0)
    loss.backward()
    assert x.grad[0].item() == pytest.approx(0.5403, abs=1e-4)
    del x, loss
    gc.collect()
    assert torch.cuda.memory_allocated() == empty_device


def test_finalizers_may_free_and_allocate_at_any_collection(empty_device, found):
    class Cycle:
        def __init__(self, size):
            self.itself, self.tensor = self, torch.empty(size, device="cuda")

        def __del__(self):
            torch.empty(3 * MIB, device="cuda")
            torch.cuda.memory_allocated()

    thresholds = gc.get_threshold()
    gc.set_threshold(1, 2, 1000)
    try:
        for step in range(500):
            Cycle(1 + step * 4099)
            if step % 10 == 0:
                torch.cuda.empty_cache()
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()
    assert gc.isenabled() and torch.cuda.memory_allocated() == empty_device
    assert {finding[0] for finding in found()} <= {"memory-growth"}


def test_threads_allocate_and_free_each_others_tensors(empty_device):
    handed, sums = queue.SimpleQueue(), []

    def work(number):
        side = torch.cuda.Stream()
        for step in range(300):
            with torch.cuda.stream(side if step % 2 else None):
                handed.put((number, torch.full((1 + step * 997,), float(number), device="cuda")))
            value, tensor = handed.get()
            torch.cuda.synchronize()
            tensor.record_stream(side)
            sums.append(bool((tensor == value).all()))
            if step % 50 == 0:
                torch.cuda.empty_cache()

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sums == [True] * 1200 and torch.cuda.memory_allocated() == empty_device


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_neither_use_nor_harm_the_device(empty_device):
    kept = [torch.ones(MIB, device="cuda")]
    if not (child := os.fork()):
        refusals = 0
        for attempt in kept[0].zero_, kept[0].cpu, lambda: torch.ones(1, device="cuda"):
            try:
                attempt()
            except RuntimeError as error:
                refusals += "fork" in str(error)
        kept.clear()
        torch.cuda.empty_cache()
        os._exit(refusals)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    assert torch.cuda.memory_allocated() == empty_device + 4 * MIB
    assert kept[0].sum() == MIB


INTERRUPTED = """
    import gc, random, signal, sys
    import torch
    from support import assert_books_balance
    from gputwin._runtime.allocator.gate import COMPILED

    armed, interrupts = False, 0

    def interrupt(*_):
        global armed
        if armed:
            armed = False
            raise KeyboardInterrupt

    def work(random):
        x = torch.empty(random.choice([1, 10**4, 10**6, 10**7]), device="cuda")
        x.record_stream(side)
        torch.empty(100, pin_memory=True).cuda(non_blocking=True)
        if random.random() < 0.2:
            torch.cuda.empty_cache()

    side, chance = torch.cuda.Stream(), random.Random(0)
    work(chance)
    signal.signal(signal.SIGALRM, interrupt)
    while interrupts < 2000:
        try:
            armed = True
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 5e-4), 0.01)
            while True:
                work(chance)
        except KeyboardInterrupt:
            interrupts += 1
    signal.setitimer(signal.ITIMER_REAL, 0)
    gc.collect()
    assert_books_balance(torch.cuda.memory_snapshot(), torch.cuda.memory_stats_as_nested_dict())
    torch.cuda.empty_cache()
    torch._C._host_emptyCache()
    free, total = torch.cuda.mem_get_info()
    pinned = torch.cuda.host_memory_stats()["allocated_bytes.current"]
    print(COMPILED, torch.cuda.memory_reserved(), total - free, pinned, gc.isenabled())
"""


@pytest.fixture
def interpreted(tmp_path):
    """An environment in which gputwin has no compiled modules."""
    source = Path(package.__file__).parent
    shutil.copytree(source, tmp_path / "gputwin", ignore=shutil.ignore_patterns("*.so"))
    return {"PYTHONPATH": f"{tmp_path}{os.pathsep}{TESTS}"}


@pytest.mark.parametrize("compiled", [True, False], ids=["compiled", "interpreted"])
def test_thousands_of_interrupts_lose_no_block(compiled, interpreted, tmp_path):
    env = {"PYTHONPATH": TESTS} if compiled else interpreted
    done = gputwin("run", "--overhead", 0, script(tmp_path, INTERRUPTED), env=env)
    assert output(done) == f"{compiled} 0 0 0 True"


def test_a_handlers_exception_is_not_lost_in_a_tensors_destructor(interpreted):
    code = """
        import sys, torch
        from gputwin._runtime.allocator import stacks

        def strike(frame, event, argument):  # As a signal's handler would.
            if frame.f_code is stacks.Stacks.here.__code__:
                raise TimeoutError("late")

        side, x = torch.cuda.Stream(), torch.ones(1, device="cuda")
        try:
            sys.setprofile(strike)
            del x
            for _ in range(100):
                pass
        except TimeoutError as error:
            print(error)
    """
    assert output(gputwin("run", "-c", textwrap.dedent(code), env=interpreted)) == "late"


def test_an_error_survives_the_freeing_of_its_operands_while_dynamo_is_watching():
    torch.cuda.Stream()  # From now on, each free looks up its line.

    @torch._dynamo.run
    def mix():
        return torch.ones(2, device="cuda") + torch.ones(2)

    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        mix()


def test_a_pool_that_lives_until_python_exits_goes_quietly(tmp_path):
    program = """
        import torch
        pool = torch.cuda.MemPool()
        torch.kept = lambda: pool  # It outlives the modules that are cleared before torch.
        with torch.cuda.use_mem_pool(pool):
            torch.ones(8, device="cuda")
    """
    assert "Exception ignored" not in gputwin("run", script(tmp_path, program)).stderr
