import re
import sys

import pytest
from support import call, script

TESTS = """
    import subprocess, sys
    import pytest, torch

    pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
    RACE = "import torch; x = torch.ones(2).cuda() + 1\\nwith torch.cuda.Stream(): x + 1"

    def test_race_fails(): exec(RACE)
    def test_race_again_fails(): exec(RACE)
    def test_child_fails(): subprocess.run([sys.executable, "-c", RACE], check=True)
    def test_card_passes(): assert "T4" in torch.cuda.get_device_name()

    @pytest.mark.gputwin(expect="stream-race")
    def test_expected_passes(): exec(RACE)

    @pytest.mark.gputwin(expect="use-after-free")
    def test_unmet_fails(): pass

    @pytest.mark.gputwin(max_memory="1MiB")
    def test_small_passes(): torch.empty(1 << 18, device="cuda")

    @pytest.mark.gputwin(max_memory="1MiB")
    def test_large_fails():
        torch.empty(1 << 19, device="cuda")
        torch.cuda.reset_peak_memory_stats()
"""


def run_pytest(folder, *flags):
    return call(sys.executable, "-m", "pytest", "-rA", "--strict-markers", *flags, cwd=folder)


@pytest.mark.parametrize("workers", [0, 2])
def test_cuda_tests_run_and_each_fails_for_its_own_findings(workers, tmp_path):
    script(tmp_path, TESTS, "test_gpu.py")
    done = run_pytest(tmp_path, "--gputwin", "--gputwin-gpu", "t4", "-n", workers)
    outcomes = re.findall(r"^(PASS|FAIL)ED test_gpu.py::\w+_(pass|fail)", done.stdout, re.M)
    assert len(outcomes) == 8 and all(got.lower() == want for got, want in outcomes), done.stdout
    assert "error[stream-race]" in done.stdout and "over the cap of 1024.00 KiB" in done.stdout


def test_without_the_flag_the_plugin_loads_nothing(tmp_path):
    code = """
        import sys, pytest

        @pytest.mark.gputwin(expect="stream-race")
        def test_light():
            assert "gputwin._pytest.options" in sys.modules
            assert not {"torch", "gputwin._runtime", "gputwin._pytorch"} & set(sys.modules)
    """
    script(tmp_path, code, "test_light.py")
    assert "1 passed" in run_pytest(tmp_path).stdout
    assert "unknown GPU 'x'" in run_pytest(tmp_path, "--gputwin", "--gputwin-gpu=x").stderr
