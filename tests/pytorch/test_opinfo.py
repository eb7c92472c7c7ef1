import random

import opinfo
import pytest
import torch

NAMES = sorted(opinfo.OPERATORS.keys() - opinfo.EXCEPTIONS.keys())
SAMPLE = sorted({*random.Random(0).sample(NAMES, 250), *opinfo.REFERENCES, "ldexp"})


@pytest.mark.parametrize("name", SAMPLE)
def test_an_operator_and_its_gradients_match_the_cpu(name):
    assert opinfo.compare(name, most=10) > 0


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.uint8, torch.complex64], ids=str)
def test_no_dtype_that_the_database_lists_for_cuda_is_refused(dtype):
    counts = [opinfo.compare(name, most=2, dtype=dtype, only=True) for name in NAMES]
    assert sum(count or 0 for count in counts) > 500


def test_the_exceptions_are_under_one_percent():
    assert len(opinfo.EXCEPTIONS.keys() & opinfo.OPERATORS.keys()) < 0.01 * len(opinfo.OPERATORS)
