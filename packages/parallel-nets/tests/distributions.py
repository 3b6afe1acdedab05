"""Ways to make a distribution from a row of 12 features `h` and a member's vector `p` of 3."""

import torch
import torch.distributions as D
import torch.nn.functional as F
from torch.distributions import transforms as T


class SquashedNormal(D.TransformedDistribution):
    def __init__(self, loc, scale):
        self.loc, self.scale = loc, scale
        super().__init__(D.Normal(loc, scale), [T.TanhTransform(cache_size=1)])

    @property
    def mean(self):
        return (self.loc * self.scale).tanh()


class Masked(D.Categorical):
    """With a tensor for each row, and one for none, that are not declared."""

    def __init__(self, logits, mask, atoms):
        self.mask, self.atoms = mask, atoms
        super().__init__(logits=logits.masked_fill(~mask, -30))

    @property
    def mean(self):
        return (self.probs * self.mask * self.atoms).sum(-1)


def positive(x):
    return F.softplus(x) + 0.5


def lower(x):
    return torch.diag_embed(positive(x)) + (x[..., None] * x[..., None, :]).tril(-1)


def gram(x):
    return lower(x) @ lower(x).mT


def normal(h, p):
    return D.Normal(h[..., :3], positive(p))


def mixture(logits, h):
    components = D.Normal(h[..., :6].unflatten(-1, (3, 2)), 1.0)
    return D.MixtureSameFamily(D.Categorical(logits=logits), D.Independent(components, 1))


def transformed(*transforms):
    return lambda h, p: D.TransformedDistribution(
        D.Independent(normal(h, p), 1), [make(p) for make in transforms]
    )


def two(kind):
    return lambda h, p: kind(positive(h[..., :3]), positive(p))


def one(kind):
    return lambda h, p: kind(positive(h[..., :3]))


def logits(kind, *args):
    return lambda h, p: kind(*args, logits=h[..., :3])


HALF = torch.tensor(0.5, dtype=torch.float64)
COMMON = {
    "Normal": normal,
    "Independent": lambda h, p: D.Independent(normal(h, p), 1),
    "Categorical": logits(D.Categorical),
    "Categorical from probs": lambda h, p: D.Categorical(h.softmax(-1)),
    "OneHotCategorical": logits(D.OneHotCategoricalStraightThrough),
    "Bernoulli": logits(D.Bernoulli),
    "Gamma": two(D.Gamma),
    "Laplace": two(D.Laplace),
    "LogNormal": two(D.LogNormal),
    "Exponential": one(D.Exponential),
    "Cauchy": two(D.Cauchy),
    "Gumbel": two(D.Gumbel),
    "Poisson": one(D.Poisson),
    "StudentT": two(D.StudentT),
    "Uniform": lambda h, p: D.Uniform(-positive(h[..., :3]), positive(p)),
    "MultivariateNormal": lambda h, p: D.MultivariateNormal(h[..., :3], scale_tril=lower(p)),
    "MultivariateNormal by row": lambda h, p: D.MultivariateNormal(p, gram(h[..., :3])),
    "MixtureSameFamily": lambda h, p: mixture(h[..., 9:], h),
    "SquashedNormal": lambda h, p: SquashedNormal(h[..., :3], positive(p)),
    "Masked": lambda h, p: Masked(h[..., :7], h[..., 5:] > -0.5, torch.arange(7.0)),
    "affine": transformed(lambda p: T.TanhTransform(1), lambda p: T.AffineTransform(p, 2.0)),
    "inverse": transformed(lambda p: T.AffineTransform(1.0, positive(p), event_dim=1).inv),
    "composed": transformed(
        lambda p: T.ComposeTransform([T.AffineTransform(p[0], p[1].exp()), T.ExpTransform()])
    ),
}
# Some of their functions are called once for each member.
RARE = {
    "Binomial": logits(D.Binomial, 5),
    "NegativeBinomial": logits(D.NegativeBinomial, 3),
    "ContinuousBernoulli": logits(D.ContinuousBernoulli),
    "RelaxedBernoulli": lambda h, p: D.RelaxedBernoulli(positive(p[0]), logits=h),
    "RelaxedOneHotCategorical": logits(D.RelaxedOneHotCategorical, HALF),
    "HalfNormal": one(D.HalfNormal),
    "Kumaraswamy": two(D.Kumaraswamy),
    "Weibull": two(D.Weibull),
    "Pareto": two(D.Pareto),
    "FisherSnedecor": two(D.FisherSnedecor),
    "LogisticNormal": two(D.LogisticNormal),
    "precision": lambda h, p: D.MultivariateNormal(h[..., :3], precision_matrix=gram(p)),
    "cat": lambda h, p: D.TransformedDistribution(
        D.Independent(normal(h, p), int(h.ndim == 1)),
        T.CatTransform([T.ExpTransform(), T.AffineTransform(p[:2], 2.0)], h.ndim - 1, [1, 2]),
    ),
}
# Their own code may draw through an autograd function or write in place, which loops its layer.
LOOPING = {
    "Geometric": lambda h, p: D.Geometric(h.sigmoid()),
    "Beta": two(D.Beta),
    "Dirichlet": one(D.Dirichlet),
    "Multinomial": logits(D.Multinomial, 4),
    "LKJCholesky": lambda h, p: D.LKJCholesky(3, positive(h[..., 0])),
    "Wishart": lambda h, p: D.Wishart(positive(h[..., 0]) + 6, scale_tril=lower(p)),
    "LowRank": lambda h, p: D.LowRankMultivariateNormal(h[..., :3], lower(p)[:, :2], positive(p)),
}
ALL = COMMON | RARE | LOOPING
