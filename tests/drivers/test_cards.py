import pytest
from support import gputwin, output

from gputwin._drivers.virtual import card_table
from gputwin._drivers.virtual.machine import Machine, cards, find_card

MIB = 1 << 20
NAMES = {
    "a100-80gb": [
        "A100",
        "NVIDIA A100-SXM4-80GB",
        "a100 80 GB",
        "A100-80G",
        "a100_80",
        "nvidia-tesla-a100",
        "GPU 0: NVIDIA A100-SXM4-80GB (UUID: GPU-5c57ee15-34b0-285a-5748-50b4b0975c8c)",
        "|   0  NVIDIA A100-SXM4-80GB          On  |   00000000:07:00.0 Off |         0 |",
    ],
    "a100-40gb": ["A100 40GB", "a100-sxm-40gb", "NVIDIA A100, 40960 MiB", "NVIDIA A100, 40 GB"],
    "a100-pcie-80gb": ["A100 PCIe", "|   1  NVIDIA A100 80G...  Off  | 00000000:07:00.0 Off |"],
    "h100": ["h100-80gb", "H100 SXM5", "3, NVIDIA H100 80GB HBM3, 81559 MiB, 700.00 W"],
    "h100-pcie": ["H100 PCIe", "h100-pcie-80gb"],
    "h100-nvl": ["H100 NVL", "h100 94gb"],
    "v100-32gb": ["v100", "Tesla V100"],
    "v100-16gb": ["V100 16GB"],
    "t4": ["Tesla T4", " T4\n", "0  Tesla T4   Off", "    Product Name      : Tesla T4"],
    "a10": ["A10", "a10 24g"],
    "a10g": ["A10G"],
    "l40": ["L40"],
    "l40s": ["L40S"],
    "a6000": ["A6000", "RTXA6000", "RTX A6000 48GB"],
    "rtx6000-ada": ["rtx6000ada", "NVIDIA RTX 6000 Ada Gene..."],
    "rtx4090": ["RTX 4090", "4090", "rtx_4090", "GeForce RTX\N{TRADE MARK SIGN} 4090"],
    "rtx4070ti": ["4070ti"],
    "rtx4070ti-super": ["RTX 4070 Ti Super", "rtx4070tisuper"],
    "rtx4060ti-8gb": ["RTX 4060 Ti"],
    "rtx4060ti-16gb": ["4060 Ti 16GB", "NVIDIA GeForce RTX 4060 Ti, 16380 MiB"],
}


@pytest.mark.parametrize(("id", "name"), [(id, name) for id in NAMES for name in NAMES[id]])
def test_a_card_goes_by_the_names_that_people_use(id, name):
    assert find_card(name).id == id


@pytest.mark.parametrize("card", cards().values(), ids=cards())
def test_every_card_is_found_by_its_id_in_words_and_by_its_line_in_nvidia_smi(card):
    assert find_card(card.id.upper().replace("-", " ")) == card
    assert find_card(f"{card.name}, {card.memory // MIB} MiB") == card
    assert find_card(card.name).name == card.name


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("a100-60gb", "a100-80gb"),
        ("rtx 4090 laptop", "rtx4090"),
        ("RTX 4090 D", "rtx4090"),
        ("rtx4090ti", "rtx4090"),
        ("RTX 3060 8GB", "rtx3060"),
        ("NVIDIA GeForce RTX 3080, 12288 MiB", "rtx3080"),
        ("Quadro RTX 6000", "rtx6000-ada"),
        ("RTX 2080", "rtx2080ti"),
        ("H200 NVL", "h200"),
        ("a1000", "a100-80gb"),
        ("8x H100", "h100"),
        ("NVIDIA H100, NVIDIA H200", "h100"),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "a100-40gb"),
    ],
)
def test_a_name_that_says_something_else_is_refused_with_the_nearest_card(name, nearest):
    with pytest.raises(ValueError, match=f"the nearest are {nearest}[,;]"):
        find_card(name)


@pytest.mark.parametrize("name", ["", "nvidia", "80gb", "rtx"])
def test_a_name_without_a_model_is_refused(name):
    with pytest.raises(ValueError, match="unknown GPU"):
        find_card(name)


@pytest.mark.parametrize("name", ["Tesla V100-SXM2...", "NVIDIA GeForce RTX 4080 ...", "..."])
def test_a_name_that_nvidia_smi_cut_short_is_refused_if_it_could_be_several_cards(name):
    with pytest.raises(ValueError, match="is cut short"):
        find_card(name)


def test_another_name_for_the_card_in_the_environment_keeps_its_memory(monkeypatch):
    monkeypatch.setenv("GPUTWIN_GPU", "RTX 4090")
    monkeypatch.setenv("GPUTWIN_MEMORY", "2GiB")
    assert Machine.from_environment("4090").card.memory == 2048 * MIB
    assert Machine.from_environment("3090").card == cards()["rtx3090"]


def test_a_pascal_card_has_no_larger_shared_memory_to_opt_in_to():
    properties = Machine.build("GTX 1080 Ti").properties(0)
    assert properties.shared_memory_per_block_optin == 49152
    assert properties.shared_memory_per_multiprocessor == 98304
    assert properties.L2_cache_size == 2883584


def test_every_card_has_a_source_and_an_id_of_its_own():
    assert len([row for row in card_table.rows() if row["source"]]) == len(cards())


def test_gpus_lists_every_card():
    rows = [line.split()[0] for line in output(gputwin("gpus")).splitlines() if "GiB" in line]
    assert rows == list(cards())
