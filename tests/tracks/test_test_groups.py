"""`Splits.test_groups` says which test rows vary together."""

import numpy as np
import pytest
import torch

from stagebench import InputError, Splits
from stagebench.runner.saving.digests import data_digest

PARTS = [(torch.arange(4.0),)] * 3


def test_groups_become_a_tensor_of_integers():
    assert Splits(*PARTS).test_groups is None
    for given in (np.array([7, 7, -1, 3], np.int8), torch.tensor([7, 7, -1, 3], dtype=torch.int32)):
        groups = Splits(*PARTS, test_groups=given).test_groups
        assert groups.dtype == torch.int64 and groups.tolist() == [7, 7, -1, 3]


@pytest.mark.parametrize(
    "groups", [np.arange(3), np.arange(4.0), np.zeros((4, 1), int), np.array(list("abab")), "subject"]
)
def test_anything_but_an_integer_for_each_test_row_is_refused(groups):
    with pytest.raises(InputError, match="test_groups"):
        Splits(*PARTS, test_groups=groups)


def test_groups_are_part_of_the_data():
    assert data_digest(Splits(*PARTS, test_groups=np.arange(4))) != data_digest(Splits(*PARTS))
