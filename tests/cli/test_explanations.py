import pickle

from support import gputwin, output, reported

MIB = 1 << 20
TRAINING = """
    import torch

    model = torch.nn.Linear(1024, 1024, bias=False).cuda()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for step in range(2):
        batch = torch.ones(64, 1024, device="cuda")
        model(batch).sum().backward()
        optimizer.step()
    kept = model(batch)
    ballast = torch.empty(100 << 20, dtype=torch.uint8, device="cuda")
"""


def test_the_peak_is_told_by_purpose_and_by_line(tmp_path):
    snapshot = tmp_path / "snapshot.pickle"
    done, report = reported(tmp_path, TRAINING, "--snapshot", snapshot)
    (device,) = report["devices"]
    shares, first = device["peak"]["categories"], device["peak"]["lines"][0]
    assert shares["parameters"] == shares["gradients"] == 4 * MIB
    assert shares["optimizer_state"] == 8 * MIB + 512 and shares["activations"] == MIB // 4
    assert (first["location"]["line"], first["bytes"]) == (11, 100 * MIB)
    assert "program.py:11  ballast = torch.empty(" in done.stderr

    from torch.cuda import _memory_viz

    data = pickle.loads(snapshot.read_bytes())
    assert "total_reserved" in _memory_viz.segsum(data) and "cudaMalloc" in _memory_viz.trace(data)
    assert "MemoryViz" in _memory_viz.trace_plot(data)
    count = sum(entry["action"] == "alloc" for entry in data["device_traces"][0])
    assert f"{count} of {count} placements" in output(gputwin("replay", snapshot))


def test_a_long_run_keeps_its_peak_and_its_failures(tmp_path):
    code = """
        from gputwin import cuda

        def idle():
            for _ in range(3000):
                cuda.ByteStorage(8)

        idle()
        try:
            cuda.ByteStorage(1 << 30)
        except cuda.OutOfMemoryError:
            idle()
        cuda.ByteStorage(30 << 20)
        idle()
    """
    flags = "--memory", "100MiB", "--overhead", 0
    done, report = reported(tmp_path, code, *flags, env={"GPUTWIN_JOURNAL_EVENTS": 500})
    (device,) = report["devices"]
    assert device["peak"]["lines"][0]["location"]["line"] == 13
    (failure,) = device["out_of_memory_errors"]
    assert failure["location"]["line"] == 10 and failure["fits_with"] == []
    assert "needs at least 924.00 MiB more" in done.stderr and not report["caveats"]
