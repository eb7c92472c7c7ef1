"""`fit` shares a run between cards only where the program would do the same on each."""

import functools
import json
import textwrap

import pytest
from support import gputwin, script

from gputwin._analysis import card_use, fit
from gputwin._drivers.virtual.machine import cards

GIB = 2**30
IDS = "t4", "v100-32gb", "l4", "rtx4090", "l40s", "a100-80gb", "h100", "b200"


def judged(needs, ids=IDS, workspace=0, **use):
    """`needs` gives the bytes that a program asks for on a card. Also gives the runs made."""
    runs = []

    @functools.cache
    def start(card, unlimited):
        runs.append(card.id + "+" * unlimited)
        full = needs(card) > card.memory - card.overhead and not unlimited
        reserved = (
            needs(card) * 5 // 4 if unlimited else min(needs(card) * 5 // 4, card.memory - GIB)
        )
        return fit.Outcome(
            needs(card), reserved, full, "", use=fit.CardUse(**use), workspace=workspace
        )

    table, caveats = fit.judge(
        [cards()[id] for id in ids],
        cards()["a100-80gb"],
        lambda card, unlimited=False: start(card, unlimited),
    )
    return {card.id: card for card in table.cards}, " ".join(caveats), runs


def test_a_close_call_gets_a_run_of_its_own_since_retries_may_save_it():
    table, caveats, runs = judged(lambda card: 20 * GIB)
    assert [id for id in table if not table[id].fits] == ["t4"] and not caveats
    assert {"l4", "rtx4090"} <= set(runs) and not {"l40s", "h100"} & set(runs)


def test_a_family_that_is_far_too_small_gets_one_run_and_only_the_largest_such_card_fails_one():
    table, _, runs = judged(lambda card: 60 * GIB, ids=("p100", "v100-32gb", "l40s", "h100"))
    assert runs == ["a100-80gb", "h100", "v100-32gb+", "p100+", "l40s"]
    assert [id for id in table if not table[id].fits] == ["p100", "v100-32gb", "l40s"]
    assert table["p100"].peak_reserved == 75 * GIB


def test_a_family_that_only_seemed_too_small_fits():
    table, _, _ = judged(lambda card: (60 if card.capability >= (8,) else 1) * GIB)
    assert table["t4"].fits and not table["l4"].fits


def test_with_cudnns_workspaces_only_cards_of_one_capability_share_a_run_and_it_is_said():
    table, caveats, runs = judged(lambda card: 4 * GIB, workspace=GIB)
    assert [id for id in table if table[id].estimated] == ["l4", "rtx4090"]
    assert "cuDNN picks its workspaces by the card" in caveats and "1024.00 MiB" in caveats
    _, caveats, fewer = judged(lambda card: 4 * GIB, workspace=1)
    assert len(fewer) < len(runs) and "cuDNN" in caveats


def test_a_card_that_only_the_workspace_overfills_gets_a_run_since_a_smaller_one_may_do():
    assert "l4" not in judged(lambda card: 30 * GIB, workspace=GIB)[2]
    assert "l4" in judged(lambda card: 30 * GIB, workspace=10 * GIB)[2]


def test_a_program_that_reads_the_memory_and_does_nothing_by_it_still_shares_runs():
    table, caveats, runs = judged(lambda card: GIB, uses_memory="a.py:1")
    assert table["l40s"].estimated and not caveats
    assert len(runs) == len(judged(lambda card: GIB)[2]) + 2


@pytest.mark.parametrize(
    "needs",
    [
        lambda card: card.memory // 2,
        lambda card: min(card.memory // 2, 30 * GIB),
        lambda card: 90 * GIB if card.memory > 100 * GIB else GIB,
    ],
    ids=["in proportion", "up to a limit", "only on the largest"],
)
def test_a_program_that_sizes_itself_gets_each_cards_own_figure(needs):
    table, caveats, _ = judged(needs, uses_memory="a.py:1")
    assert "At a.py:1, the program sizes itself" in caveats
    for id, verdict in table.items():
        assert verdict.fits and not verdict.estimated
        assert verdict.peak_reserved == needs(cards()[id]) * 5 // 4


def test_a_use_of_the_name_is_a_caveat_and_a_test_of_it_gives_each_card_a_run():
    table, caveats, _ = judged(lambda card: GIB, uses_name="a.py:1")
    assert table["l40s"].estimated and "At a.py:1, the program reads the card's name" in caveats
    table, caveats, runs = judged(lambda card: GIB, uses_name="a.py:1", tests_name="a.py:1")
    assert sorted(runs) == sorted(IDS) and "tests the card's name" in caveats


def test_a_use_of_the_capability_splits_the_families():
    table, _, _ = judged(lambda card: (2 + card.capability[1]) * GIB, uses_capability="a.py:1")
    assert table["l4"].estimated and table["l4"].peak_reserved == 11 * GIB * 5 // 4


@pytest.mark.parametrize(
    ("fact", "source", "expected"),
    [
        ("memory", "print(f'{props.total_memory / 1e9:.1f} GB')", []),
        ("memory", "free, total = torch.cuda.mem_get_info()\nlogger.info('%d', total - free)", []),
        ("memory", "gb = round(p.total_memory / 1e9)\ntext = f'{gb}'\nprint(text)", []),
        ("memory", "gb = p.total_memory\nprint(gb)\nbatch = gb // 9\nrun(batch)", ["uses_memory"]),
        ("memory", "print('{:.1f}'.format(round(p.total_memory / 1e9)))", []),
        ("memory", "gb = p.total_memory >> 30\nrun(2 ** int(math.log(gb, 2)))", ["uses_memory"]),
        ("memory", "batch = p.total_memory >> 30\nprint('loss', train(batch))", ["uses_memory"]),
        ("capability", "print(p.major, p.minor)", []),
        ("capability", "if p.major >= 10: pass", ["uses_capability"]),
        ("memory", "LIMIT = p.total_memory", ["uses_memory"]),
        ("memory", "self.total = p.total_memory", ["uses_memory"]),
        ("memory", "x = allocate(p.total_memory)\nprint(x)", ["uses_memory"]),
        ("memory", "getattr(p, 'total_memory')", ["uses_memory"]),
        ("memory", "not Python at all", ["uses_memory"]),
        ("name", "print(torch.cuda.get_device_name() if ready == 1 else 'cpu')", []),
        ("name", "save({'gpu': torch.cuda.get_device_name()})", ["uses_name"]),
        ("name", "n = p.name.lower()\nif 'a100' in n: pass", ["uses_name", "tests_name"]),
        ("name", "run(SIZES[get_device_name(0)])", ["uses_name", "tests_name"]),
        ("name", "run(SIZES.get(p.name, 8))", ["uses_name", "tests_name"]),
    ],
)
def test_the_source_tells_what_becomes_of_a_fact(fact, source, expected, tmp_path):
    (path := tmp_path / "a.py").write_text(source)
    use = card_use.of_reads([(fact, str(path), 1)])
    assert [field for field, place in use._asdict().items() if place] == expected


def fitted(folder, code, ids):
    script(folder, textwrap.dedent(code))
    gputwin("fit", "--json", "report.json", "--cards", ids, "program.py", cwd=folder)
    report = json.loads((folder / "report.json").read_text())
    return report["fit"]["cards"], " ".join(report["caveats"])


@pytest.mark.parametrize(
    "total",
    [
        "cuda.mem_get_info()[1]",
        "cuda.get_device_properties().total_memory",
        "int(os.popen('nvidia-smi --query-gpu=memory.total --format=csv').read().split()[2]) << 20",
    ],
    ids=["mem_get_info", "properties", "nvidia-smi"],
)
def test_each_way_to_ask_for_the_memory_is_noticed(total, tmp_path):
    code = f"import os; from gputwin import cuda\ncuda.ByteStorage(({total}) // 2)"
    table, caveats = fitted(tmp_path, code, "l4,a100-80gb")
    assert "sizes itself" in caveats and ("program.py:2" in caveats or "nvidia-smi" in total)
    for card in table:
        assert card["fits"] and card["peak_reserved"] == pytest.approx(card["capacity"] / 2, 1e-3)


@pytest.mark.parametrize(
    "major",
    [
        "cuda.get_device_properties().major",
        "int(float(os.popen('nvidia-smi --query-gpu=compute_cap --format=csv').read().split()[1]))",
        "nvml.nvmlDeviceGetCudaComputeCapability(nvml.nvmlDeviceGetHandleByIndex(0))[0]",
    ],
    ids=["properties", "nvidia-smi", "NVML"],
)
def test_each_way_to_ask_for_the_generation_is_noticed(major, tmp_path):
    code = "import os, pynvml as nvml; from gputwin import cuda; nvml.nvmlInit()\n"
    table, _ = fitted(tmp_path, f"{code}cuda.ByteStorage(({major}) << 30)", "h100,b200")
    assert [card["peak_reserved"] for card in table] == [9 * GIB, 10 * GIB]


@pytest.mark.parametrize(("fields", "counts"), [("name", True), ("count,name", False)])
def test_asking_nvidia_smi_for_the_name_counts_unless_accelerate_does(fields, counts, tmp_path):
    code = f"""
        import os
        from gputwin import cuda
        os.system("nvidia-smi --query-gpu={fields} --format=csv,noheader")
        cuda.ByteStorage(1 << 30)
    """
    done = gputwin("fit", "--cards", "a100,a100-40gb", script(tmp_path, code))
    assert done.returncode == 0
    assert ("reads the card's name" in done.stdout + done.stderr) == counts


def test_a_card_fits_if_the_program_retries_with_less_and_then_trains(tmp_path):
    code = """
        import torch
        optimizer = torch.optim.SGD([torch.ones(9, device="cuda", requires_grad=True)])
        try: kept = torch.empty(40 << 28, device="cuda")
        except torch.OutOfMemoryError: kept = torch.empty(10 << 28, device="cuda")
        optimizer.step()
    """
    table, caveats = fitted(tmp_path, code, "l4,a100-80gb")
    assert [(card["fits"], card["peak_reserved"] >> 30) for card in table] == [
        (True, 10),
        (True, 40),
    ]
    assert "tries again when it runs out of memory" in caveats
