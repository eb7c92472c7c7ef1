import pytest
import torch

from gputwin.multiprocessing import reductions


def crossed(reduce, thing):
    rebuild, arguments = reduce(thing)
    return rebuild(*arguments)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_tensor_keeps_its_class_its_layout_and_its_memory(device):
    tensor = torch.nn.Parameter(torch.ones(3, 4, device=device, dtype=torch.bfloat16).t()[1:])
    again = crossed(reductions.reduce_tensor, tensor)
    assert type(again) is torch.nn.Parameter and again.requires_grad and again.equal(tensor)
    assert (again.data_ptr(), again.stride()) == (tensor.data_ptr(), tensor.stride())
    assert crossed(reductions.reduce_tensor, torch.empty(0, device=device)).device == tensor.device
    with pytest.raises(RuntimeError, match="non-leaf tensor"):
        reductions.reduce_tensor(tensor * 2)
    del tensor, again
    torch.cuda.ipc_collect()


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_a_host_storage_crosses_by_descriptor_or_name_with_one_mapping(strategy, monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", strategy)
    storage = torch.arange(4, dtype=torch.uint8).untyped_storage()
    assert crossed(reductions.reduce_storage, storage).data_ptr() == storage.data_ptr()
    rebuild, arguments = reductions.reduce_storage(storage)
    reductions.shared_cache.clear()  # As in another process.
    other = rebuild(*arguments)
    other[0] = 9
    assert other.data_ptr() != storage.data_ptr() and storage.tolist() == [9, 1, 2, 3]
    reference = reductions.StorageWeakRef(other)
    del other
    assert reference.expired()
    assert crossed(reductions.reduce_storage, torch.UntypedStorage()).nbytes() == 0
