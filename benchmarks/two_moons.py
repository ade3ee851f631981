"""Flows of one size on two moons: CPAB layers, affine couplings and spline couplings.

Each takes the learning rate that does best on validation points, and is scored on test points.
"""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import pages

NOISE, STEPS, BATCH, RATES, SEEDS = 0.05, 400, 256, (0.01, 0.03), (0, 1, 2)
CENTRE, SPREAD = torch.tensor([0.5, 0.25]), torch.tensor([0.87, 0.5])


def on_the_moons(turns: Tensor) -> Tensor:
    """From 0 to 1 along the upper moon, and from 1 to 2 along the lower, as in scikit-learn."""
    upper = torch.stack([(math.pi * (turns % 1)).cos(), (math.pi * (turns % 1)).sin()], 1)
    return torch.where(turns[:, None] < 1, upper, torch.tensor([1, 0.5]) - upper)


def draw(n: int) -> Tensor:
    """Points with about zero mean and unit variance."""
    return (on_the_moons(2 * torch.rand(n)) + NOISE * torch.randn(n, 2) - CENTRE) / SPREAD


def true_log_prob(x: Tensor) -> Tensor:
    centres = (on_the_moons((torch.arange(400) + 0.5) / 200) - CENTRE) / SPREAD
    parts = torch.distributions.Normal(centres, NOISE / SPREAD).log_prob(x[:, None]).sum(2)
    return parts.logsumexp(1) - math.log(len(centres))


def flow_of(layers: list) -> nn.Module:
    from nflows import distributions, flows, transforms

    return flows.Flow(transforms.CompositeTransform(layers), distributions.StandardNormal([2]))


def cpab(_: Tensor) -> nn.Module:
    from flowkit.spatial import CPAB, FamilyTransform

    return flow_of([FamilyTransform(CPAB((n, n)), bound=4) for n in (10, 8, 6)])


def splines(_: Tensor) -> nn.Module:
    from nflows.nn.nets import ResidualNet
    from nflows.transforms import PiecewiseRationalQuadraticCouplingTransform as Coupling

    net = partial(ResidualNet, hidden_features=6, num_blocks=1)
    options = {"num_bins": 8, "tails": "linear", "tail_bound": 3}
    return flow_of([Coupling([k % 2, 1 - k % 2], net, **options) for k in range(3)])


def couplings(train: Tensor) -> nn.Module:
    from flowkit.flows import FlowPrior

    prior = FlowPrior(2, layers=8, hidden_features=21)
    prior.initialize(train)
    return prior


MODELS = {"`FlowPrior`": couplings, "nflows' spline couplings": splines, "CPAB layers": cpab}


def trained(make, train: Tensor, rate: float, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    model = make(train)
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, STEPS, pct_start=0.1)
    for batch in train[torch.randint(len(train), (STEPS, BATCH))]:
        optimizer.zero_grad()
        (-model.log_prob(batch).mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5, foreach=True)
        optimizer.step()
        schedule.step()
    return model.requires_grad_(False)


def measure() -> None:
    torch.manual_seed(0)
    train, validation, test = draw(10_000), draw(5000), draw(10_000)
    gaussian = torch.distributions.MultivariateNormal(train.mean(0), train.T.cov())
    figures = {"a Gaussian": {"parameters": 5, "losses": [-gaussian.log_prob(test).mean().item()]}}
    for name, make in MODELS.items():
        tried = {rate: trained(make, train, rate, SEEDS[0]) for rate in RATES}
        losses = {rate: -model.log_prob(validation).mean().item() for rate, model in tried.items()}
        rate = min(losses, key=losses.__getitem__)
        models = [tried[rate], *(trained(make, train, rate, seed) for seed in SEEDS[1:])]
        figures[name] = {
            "parameters": sum(parameter.numel() for parameter in models[0].parameters()),
            "validation": losses,
            "losses": [-model.log_prob(test).mean().item() for model in models],
        }
        print(name, figures[name], flush=True)
    figures["the true density"] = {"parameters": 0, "losses": [-true_log_prob(test).mean().item()]}
    pages.store("two-moons", {"noise": NOISE, "steps": STEPS, "batch": BATCH}, figures)


def tables() -> pages.Tables:
    rows = []
    for name, result in pages.stored("two-moons").items():
        losses, count = result["losses"], result["parameters"]
        spread = f" ± {np.std(losses, ddof=1):.3f}" if len(losses) > 1 else ""
        rows.append([name, f"{count:,}" if count else "", f"{np.mean(losses):.3f}{spread}"])
    header = ["model", "parameters", "negative log-likelihood"]
    return {("interop.md", "two moons"): pages.markdown(header, rows)}


if __name__ == "__main__":
    torch.set_num_threads(1)
    measure()
    pages.publish_all(tables())
