import numpy as np
from scipy import stats

from stagebench.training.run import BatchOrder


def test_every_order_of_the_rows_is_as_likely():
    orders, counts = np.unique(BatchOrder(4, 2, key=7).epochs(0, 4800), axis=0, return_counts=True)
    assert np.sort(orders).tolist() == [[0, 1, 2, 3]] * 24
    assert stats.chisquare(counts).pvalue > 0.001


def test_an_epochs_order_depends_on_its_key_and_number_alone():
    order = BatchOrder(50, 8, key=1)
    assert np.array_equal(order.epochs(2, 3)[2], order.epoch(4))
    assert not np.array_equal(order.epoch(4), BatchOrder(50, 8, key=2).epoch(4))
