"""torch.distributions with its argument checks: densities, draws, and the draws' gradients."""

import numpy as np
import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from scipy import special, stats
from torch import nn

from tests.native.harness import assert_function_matches, native_step
from tests.native.test_draws import drawn

SIZE = (4, 2500)


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (lambda x: D.Normal(x, 2 * x).sample(), stats.norm(1, 2)),
        (lambda x: D.Normal(x, 2.0).rsample(), stats.norm(1, 2)),
        (lambda x: D.Gamma(0.2 * x, 2.0).sample(), stats.gamma(0.2, scale=0.5)),
        (lambda x: D.Gamma(x, x).rsample(), stats.gamma(1)),
        (lambda x: D.Gamma(3e5 * x, 1.0).rsample(), stats.gamma(3e5)),
        (lambda x: D.Beta(0.4 * x, 3.0).sample(), stats.beta(0.4, 3)),
        (lambda x: D.Beta(2.0, 5.0).sample(x.shape), stats.beta(2, 5)),
        (lambda x: D.Dirichlet(x[..., None] * torch.arange(1, 4)).rsample()[..., 1], stats.beta(2, 4)),
        (lambda x: D.Exponential(3 * x).rsample(), stats.expon(scale=1 / 3)),
        (lambda x: D.Laplace(x, 2.0).rsample(), stats.laplace(1, 2)),
        (lambda x: D.StudentT(4 * x).rsample(), stats.t(4)),
        (lambda x: D.Cauchy(x, 2.0).rsample(), stats.cauchy(1, 2)),
        (lambda x: torch.empty_like(x).log_normal_(0, 0.5), stats.lognorm(0.5)),
        (lambda x: F.rrelu(-x, 0.1, 0.4, training=True), stats.uniform(-0.4, 0.3)),
    ],
)
def test_continuous_draws_have_their_distribution(draw, distribution, isa):
    assert stats.kstest(drawn(draw, SIZE).flatten(), distribution.cdf).pvalue > 0.001


def classes(x):
    return x[..., None] * torch.tensor([1.0, 0.0, 3.0, 4.0])


CHANCES = {0: 1 / 8, 2: 3 / 8, 3: 1 / 2}


@pytest.mark.parametrize(
    ("draw", "chances"),
    [
        (lambda x: D.Bernoulli(logits=x).sample(), {0: special.expit(-1), 1: special.expit(1)}),
        (lambda x: D.Categorical(classes(x)).sample(), CHANCES),
        (lambda x: D.Categorical(logits=classes(x[0]).log()).sample([len(x)]), CHANCES),
        (lambda x: F.gumbel_softmax(classes(x).log(), 0.5, hard=True).argmax(-1), CHANCES),
        (lambda x: torch.randint_like(x, 1, 3), {1: 0.5, 2: 0.5}),
        (lambda x: torch.empty_like(x).geometric_(0.5).clamp(max=3), {1: 0.5, 2: 0.25, 3: 0.25}),
    ],
)
def test_discrete_draws_have_their_distribution(draw, chances, isa):
    values, counts = np.unique(drawn(draw, SIZE), return_counts=True)
    assert values.tolist() == list(chances)
    assert stats.chisquare(counts, counts.sum() * np.array(list(chances.values()))).pvalue > 0.001


def test_alpha_dropout_takes_pytorchs_two_values():
    ours, theirs = drawn(lambda x: F.alpha_dropout(x, 0.2, True)), F.alpha_dropout(torch.ones(200), 0.2, True)
    torch.testing.assert_close(ours.unique(), theirs.unique())
    assert stats.binomtest(int((ours < 0).sum()), ours.numel(), 0.2).pvalue > 0.001


def draws_and_gradients(family, *concentrations):
    shape = (2, 100)
    model = nn.ParameterList([torch.zeros(shape), *(torch.full(shape, each) for each in concentrations)])
    loss = lambda model, x: ((model[0] + x) * family(*list(model)[1:]).rsample()).sum()  # noqa: E731
    return [each.double().numpy() for each in native_step(model, loss, (torch.ones(shape),))[1]]


def slope_at_fixed_quantile(family, x, concentrations, which):
    step = 1e-5 * concentrations[which]
    up, down = (
        family(*(np.array(concentrations) + sign * step * (np.arange(len(concentrations)) == which)))
        for sign in (1, -1)
    )
    rise = np.where(up.cdf(x) < 0.5, up.cdf(x) - down.cdf(x), down.sf(x) - up.sf(x))
    return -rise / (2 * step) / family(*concentrations).pdf(x)


@pytest.mark.parametrize("a", [0.1, 1.0, 7.0, 900.0, 5e4])
def test_a_gamma_draw_moves_with_its_quantile(a, isa):
    x, slope = draws_and_gradients(lambda a: D.Gamma(a, 1.0), a)
    np.testing.assert_allclose(slope, slope_at_fixed_quantile(stats.gamma, x, [a], 0), rtol=2e-4)


@pytest.mark.parametrize(
    "both",
    [
        (0.5, 0.7),
        (1.0, 1.0),
        (2.0, 30.0),
        (400.0, 300.0),
        (9000.0, 8000.0),
        (5e4, 3.0),
        (3e4, 2e4),
        (1e6, 5e3),
    ],
)
def test_a_beta_draw_moves_with_its_quantile(both, isa):
    x, *slopes = draws_and_gradients(D.Beta, *both)
    for which, slope in enumerate(slopes):
        expected = slope_at_fixed_quantile(stats.beta, x, both, which)
        np.testing.assert_allclose(slope, expected, rtol=5e-3, atol=1e-4 * np.abs(expected).mean())


def test_the_mean_gradient_of_a_dirichlet_draw_is_that_of_its_mean():
    concentration, weights = torch.tensor([0.5, 2.0, 4.0], requires_grad=True), torch.tensor([1.0, -2.0, 0.5])
    model = nn.ParameterList([concentration.detach().repeat(20_000, 1)])
    loss = lambda model, x: (D.Dirichlet(model[0] * x).rsample() * weights).sum()  # noqa: E731
    [found] = native_step(model, loss, (torch.ones(20_000, 1),))[1]
    [expected] = torch.autograd.grad(D.Dirichlet(concentration).mean @ weights, concentration)
    assert ((found.mean(0) - expected).abs() < 4 * found.std(0) / len(found) ** 0.5).all()


@pytest.mark.parametrize("family", [D.Normal, D.Gamma, D.Beta])
def test_a_plain_sample_passes_no_gradient(family):
    model = nn.ParameterList([torch.ones(3), torch.ones(3)])
    loss = lambda model, x: (model[0] * family(model[1], x).sample()).sum()  # noqa: E731
    assert native_step(model, loss, (torch.ones(2, 3),))[1][1] is None


FAMILIES = {
    "normal": (lambda a, b: D.Normal(a, b.exp()), lambda v: v),
    "bernoulli": (lambda a, b: D.Bernoulli(logits=a + b), lambda v: (v > 0).float()),
    "bernoulli by chance": (lambda a, b: D.Bernoulli((a + b).sigmoid()), lambda v: (v > 0).float()),
    "categorical": (lambda a, b: D.Categorical(logits=a + b), lambda v: v.argmax(-1)),
    "categorical by chance": (lambda a, b: D.Categorical((a + b).exp()), lambda v: v.argmax(-1)),
    "gamma": (lambda a, b: D.Gamma(a.exp(), b.exp()), torch.exp),
    "beta": (lambda a, b: D.Beta(a.exp(), b.exp()), torch.sigmoid),
    "dirichlet": (lambda a, b: D.Dirichlet((a + b).exp()), lambda v: v.softmax(-1)),
    "independent": (lambda a, b: D.Independent(D.Laplace(a, b.exp()), 1), lambda v: v),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_densities_entropies_and_divergences_match_autograd(name):
    family, into_support = FAMILIES[name]

    def function(a, b, value):
        p, q = family(a / 2, b / 2), family(b / 2, value / 2)
        return p.log_prob(into_support(value.detach())), p.entropy(), D.kl_divergence(p, q)

    assert_function_matches(function, [(6, 5)] * 3, tolerance=1e-4)
