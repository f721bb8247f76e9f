import pytest
import torch

from stagebench.gain import Cyclic, GainGraph
from stagebench.models import MlpTiny, RnnSmall, TransformerTiny
from stagebench_kernels.attention import Pattern


@pytest.mark.parametrize(
    ("make", "inputs", "outputs", "parameters"),
    [(MlpTiny, (16,), 6, 5638), (RnnSmall, (16, 3), 2, 13378), (TransformerTiny, (32, 1), 1, 71169)],
)
def test_reference_sizes(make, inputs, outputs, parameters):
    model = make()
    assert model(torch.zeros(5, *inputs)).shape == (5, outputs)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters


def test_the_sparse_transformer_is_the_dense_one_under_a_mask():
    torch.manual_seed(0)
    pattern = Pattern.band(9, 2)
    dense, sparse = TransformerTiny(length=9), TransformerTiny(length=9, pattern=pattern)
    sparse.load_state_dict(dense.state_dict())
    x = torch.randn(3, 9, 1)
    states = dense.embed(x) + dense.positions
    for layer in dense.layers:
        states = layer(states, src_mask=~pattern.to_mask())
    torch.testing.assert_close(sparse.features(x), states)


def test_label_bias_favours_the_pairs_of_its_gain():
    torch.manual_seed(0)
    graph = GainGraph(3, [(0, 1, 1), (1, 2, 1)], Cyclic(4))
    biased = TransformerTiny(length=3, pattern=graph.pattern(), labels=graph.pair_gains())
    only_itself = TransformerTiny(length=3, pattern=Pattern.band(3, 0))
    only_itself.load_state_dict(biased.state_dict(), strict=False)
    x = torch.randn(4, 3, 1)
    assert not torch.allclose(biased(x), only_itself(x), atol=1e-3)
    for layer in biased.layers:
        layer.label_bias.detach()[:, 0] = 50
    torch.testing.assert_close(biased(x), only_itself(x))
