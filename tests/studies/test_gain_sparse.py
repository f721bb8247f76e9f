from types import SimpleNamespace

import pytest
import torch

from stagebench import Pattern
from stagebench.studies import gain_sparse
from stagebench.tracks.synthetic import sequence
from stagebench.training.recipe import call_with

DATA = sequence.data(0, n_train=64)


def build(arm, seed=0):
    torch.manual_seed(seed)
    source = SimpleNamespace(model=gain_sparse.transformer(DATA).eval())
    return call_with(arm.model, {"data": DATA, "seed": seed, "source": source})


def mask_of(model):
    return model.layers[0].self_attn.pattern.to_mask()


def test_each_arm_attends_both_ways_along_its_number_of_edges():
    study = gain_sparse.study()
    edges = {}
    for arm in [study.idea, *study.controls]:
        mask = mask_of(build(arm))
        assert mask.diagonal().all() and torch.equal(mask, mask.T)
        edges[arm.name] = int(mask.triu(1).sum())
    assert edges.pop("tight graph") == 63
    assert list(edges.values()) == [51] * 5


def test_the_graph_is_drawn_anew_for_each_seed():
    idea = gain_sparse.study().idea
    assert torch.equal(mask_of(build(idea, 1)), mask_of(build(idea, 1)))
    assert not torch.equal(mask_of(build(idea, 1)), mask_of(build(idea, 2)))


@pytest.mark.parametrize("label_bias", [False, True])
def test_the_label_bias_control_is_the_idea_with_the_option_turned(label_bias):
    study = gain_sparse.study(label_bias=label_bias)
    idea, control = build(study.idea), build(study.controls[-1])
    assert torch.equal(mask_of(idea), mask_of(control))
    biased, plain = (idea, control) if label_bias else (control, idea)
    assert biased.layers[0].label_bias.shape == (2, 4)
    assert not hasattr(plain.layers[0], "label_bias")


def test_the_band_takes_the_nearest_pairs():
    assert gain_sparse.heaviest(gain_sparse.nearness(DATA, 0), 31 + 30) == Pattern.band(32, 2)


def test_pruning_keeps_the_pairs_that_the_dense_model_attends_to():
    torch.manual_seed(0)
    dense = gain_sparse.transformer(DATA).eval()
    with torch.no_grad():  # positions 3 and 17 share a large code, and queries match keys by similarity
        dense.positions[[3, 17]] = 5 * torch.randn(64)
        for layer in dense.layers:
            layer.self_attn.in_proj_weight[:128] = torch.eye(64).repeat(2, 1)
    pattern = gain_sparse.heaviest(gain_sparse.mean_attention(dense, DATA.train[0]), 1)
    assert pattern.to_mask().triu(1).nonzero().tolist() == [[3, 17]]


def test_one_layer_carries_an_input_along_the_edges_and_nowhere_else():
    model = build(gain_sparse.study().idea)
    del model.layers[1]
    x = DATA.test[0][:1]
    influence = torch.autograd.functional.jacobian(lambda x: model.features(x)[0, :, 0], x)[:, 0, :, 0]
    assert torch.equal(influence != 0, mask_of(model))


def test_signature_is_false_when_half_of_the_positions_cannot_reach_the_forecast():
    study = gain_sparse.study()
    cut_off = gain_sparse.transformer(DATA, Pattern.band(32, 0))
    cut_off.head.weight.detach()[:, : 16 * 64] = 0
    dense, connected, cut = (
        [study.signature.measure(SimpleNamespace(model=model.eval(), seed=0), DATA)]
        for model in (build(study.baseline), build(study.idea), cut_off)
    )
    observed, confirmed = gain_sparse.judge(dense, connected)
    assert confirmed and (observed["gain_edges"], observed["nodes"]) == (51, 32)
    observed, confirmed = gain_sparse.judge(dense, cut)
    assert not confirmed and observed["idea_input_gradient_active_fraction"] == 0.5
