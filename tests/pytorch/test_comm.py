import pytest
import torch
from torch.cuda import comm


def test_scattering_and_gathering_keep_values_and_channels_last():
    images = torch.randn(4, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    parts = comm.scatter(images, (0, 1))
    whole = comm.gather(parts, destination=1)
    assert [part.get_device() for part in (*parts, whole)] == [0, 1, 1]
    assert whole.stride() == images.stride() and torch.equal(whole.cpu(), images)


def test_a_coalesced_broadcast_shares_buffers_but_not_versions():
    tensors = [torch.ones(3).cuda(), torch.arange(2).cuda(), torch.zeros(2, 2).cuda()]
    same, (first, whole, last) = comm.broadcast_coalesced(tensors, (0, 1))
    assert same[0] is tensors[0] and whole.tolist() == [0, 1] and last.get_device() == 1
    version = last._version
    first.add_(1)
    assert last.data_ptr() - first.data_ptr() == 12 and last._version == version


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("comm.scatter(x, ())", "at least one device"),
        ("comm.scatter(x, (0, 1), [2])", "same length"),
        ("comm.scatter(x, out=[x[:1]])", "Total size for output tensors"),
        ("comm.broadcast(x, out=[x.cpu()])", "output tensor at index 0 has device 'cpu'"),
        ("comm.gather([x, x[:, :1]])", "index 1 has invalid shape"),
        ("comm.gather([x, x], out=x)", "Expected out tensor to have shape"),
    ],
)
def test_misuse_fails_as_in_pytorch(code, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        eval(code, {"comm": comm, "x": torch.ones(2, 2, device="cuda")})
