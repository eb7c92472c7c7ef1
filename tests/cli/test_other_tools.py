"""What a program meets beside PyTorch: NVML, nvidia-smi, Triton and compiled extensions."""

import json
import re
import sys
import sysconfig

from support import call, gputwin, output, script

from gputwin._drivers.virtual.machine import find_card


def test_nvml_and_nvidia_smi_show_the_cards_and_their_use(tmp_path):
    code = """
        import os, subprocess, pynvml
        from gputwin import cuda

        kept = cuda.ByteStorage(100 << 20, device=1)
        pynvml.nvmlInit()
        pynvml._nvmlGetFunctionPointer("nvmlDeviceGetMemoryInfo_v2")  # As gpustat does.
        card = pynvml.nvmlDeviceGetHandleByIndex(1)
        (user,) = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
        used = pynvml.nvmlDeviceGetMemoryInfo(card).used >> 20
        name = pynvml.nvmlDeviceGetName(card)
        assert pynvml.nvmlDeviceGetCpuAffinity(card, 1)[0] >> min(os.sched_getaffinity(0)) & 1
        print(pynvml.nvmlDeviceGetCount(), name, used, user.pid == os.getpid())
        try:
            pynvml.nvmlDeviceGetSerial(card)
        except pynvml.NVMLError_NotSupported:
            query = "--query-gpu=index,memory.used,serial --format=csv"
            print(subprocess.getoutput(f"nvidia-smi {query}; nvidia-smi -L -i 1 | cut -c-15"))
    """
    assert output(gputwin("run", "--gpu", "t4", "--gpus", 2, script(tmp_path, code))).split(
        "\n"
    ) == [
        "2 Tesla T4 218 True",
        "index, memory.used [MiB], serial",
        "0, 0 MiB, [N/A]",
        "1, 218 MiB, [N/A]",
        "GPU 1: Tesla T4",
    ]


def smi(*words):
    machine = {"GPUTWIN_GPU": "a100-80gb", "GPUTWIN_GPUS": 2}
    return output(call(sys.executable, "-m", "gputwin._management.smi", *words, env=machine))


def test_nvidia_smi_answers_queries_under_the_fields_own_names():
    asked = "gpu_name,compute_mode,clocks.max.sm,clocks.mem,mig.mode.current,power.limit"
    assert smi(f"--query-gpu={asked}", "--format=csv", "-i", 1).splitlines() == [
        "name, compute_mode, clocks.max.sm [MHz], clocks.current.memory [MHz], mig.mode.current, "
        "power.limit [W]",
        "NVIDIA A100-SXM4-80GB, Default, 1410 MHz, 1593 MHz, Disabled, 400.00 W",
    ]


def test_nvidia_smi_prints_its_log_its_versions_and_the_topology():
    log = smi("-q")
    assert find_card(re.search("Product Name.*", log)[0]).id == "a100-80gb"
    assert len(re.findall(r"FB Memory Usage\n +Total +: \d+ MiB", log)) == 2
    assert "Clocks" in log and "Clocks" not in smi("-q", "-d", "MEMORY")
    assert re.search(r"^CUDA Version +: 13.0$", smi("--version"), re.M)
    assert smi("topo", "-m").splitlines()[1].startswith("GPU0\t X \tNV12\t")


def test_naming_a_device_twice_keeps_cuda_from_starting():
    code = "from gputwin import cuda; print(cuda.device_count(), cuda.is_available()); cuda.init()"
    done = gputwin("run", "-c", code, env={"CUDA_VISIBLE_DEVICES": "0,0"})
    assert done.stdout == "0 False\n" and "UserWarning: CUDA initialization" in done.stderr
    assert done.returncode == 1 and done.stderr.count("Error 101: invalid device ordinal") == 2


def test_ranges_that_overlap_without_nesting_get_tracks_of_their_own(tmp_path):
    code = """
        from gputwin.cuda import nvtx
        nvtx.range_push("outer")
        first = nvtx.range_start("first")
        second = nvtx.range_start("second")
        nvtx.range_end(first), nvtx.range_end(second), nvtx.range_pop()
    """
    output(gputwin("run", "--trace", tmp_path / "trace.json", script(tmp_path, code)))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["name"]: event["tid"] for event in events if event["ph"] == "X"}
    assert tracks["outer"] == tracks["first"] != tracks["second"]


EXTENSION = """
    #include <Python.h>
    __attribute__((section(".nv_fatbin"), used)) static const char kernels[] = "device code";
    int launch(void *data) { return 7; }
    static PyObject *forward(PyObject *self, PyObject *x) { return PyLong_FromLong(7); }
    static PyMethodDef methods[] = {{"forward", forward, METH_O}, {0}};
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast", 0, -1, methods};
    PyObject *PyInit_fast(void) { return PyModule_Create(&module); }
"""


def test_a_compiled_extension_is_refused_the_devices_memory(tmp_path):
    (tmp_path := tmp_path / "envs/torch/lib").mkdir(parents=True)  # It is not torch's own for that.
    source, headers = script(tmp_path, EXTENSION, "fast.c"), sysconfig.get_path("include")
    output(call("cc", "-shared", "-fPIC", f"-I{headers}", source, "-o", tmp_path / "fast.so"))
    code = """
        import ctypes, torch, fast

        launch = lambda x: ctypes.CDLL(fast.__file__).launch(ctypes.c_void_p(x.data_ptr()))
        for call in fast.forward, launch:
            print(call(torch.ones(1)))
            try:
                call(torch.ones(1, device="cuda"))
            except NotImplementedError as error:
                print(str(error).partition(",")[0])
    """
    refusal = "{} is in a compiled CUDA extension (fast.so)"
    lines = output(gputwin("run", script(tmp_path, code))).split("\n")
    assert lines == ["7", refusal.format("forward"), "7", refusal.format("launch")]
