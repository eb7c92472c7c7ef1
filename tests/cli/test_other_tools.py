"""What a program meets beside PyTorch: NVML, nvidia-smi, Triton and compiled extensions."""

import sysconfig

from support import call, gputwin, output, script


def test_nvml_and_nvidia_smi_show_the_cards_and_their_use(tmp_path):
    code = """
        import os, subprocess, pynvml
        from gputwin import cuda

        kept = cuda.ByteStorage(100 << 20, device=1)
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByIndex(1)
        (user,) = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
        used = pynvml.nvmlDeviceGetMemoryInfo(card).used >> 20
        name = pynvml.nvmlDeviceGetName(card)
        assert pynvml.nvmlDeviceGetCpuAffinity(card, 1)[0] >> min(os.sched_getaffinity(0)) & 1
        print(pynvml.nvmlDeviceGetCount(), name, used, user.pid == os.getpid())
        try:
            pynvml.nvmlDeviceGetPowerUsage(card)
        except pynvml.NVMLError_NotSupported:
            query = "--query-gpu=index,memory.used,power.draw --format=csv"
            print(subprocess.getoutput(f"nvidia-smi {query}; nvidia-smi -L -i 1 | cut -c-15"))
    """
    assert output(gputwin("run", "--gpu", "t4", "--gpus", 2, script(tmp_path, code))).split(
        "\n"
    ) == [
        "2 Tesla T4 218 True",
        "index, memory.used [MiB], power.draw",
        "0, 0 MiB, [N/A]",
        "1, 218 MiB, [N/A]",
        "GPU 1: Tesla T4",
    ]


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
