"""Scores on the test split: bounds on the likelihood, and what each code knows of each factor."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from torch import Tensor

from flowkit.metrics import dci
from flowkit_examples.vitae.data import ImageSet
from flowkit_examples.vitae.models.base import Autoencoder
from flowkit_examples.vitae.models.baselines import VAE

NEIGHBOURS = 5
REFERENCE_IMAGES = 20_000
SCORED_IMAGES = 10_000
IMPORTANCE_SAMPLES = 100
# Importance sampling covers as many images as hold this many values: 334 digits.
IMPORTANCE_VALUES = 2**18


class Coded(NamedTuple):
    """Some images' posterior means ``(N, A + P)``, and their factors."""

    codes: np.ndarray
    factors: dict[str, np.ndarray]


@torch.no_grad()
def evaluate(model: Autoencoder, data: ImageSet) -> dict[str, Any]:
    test = data.split.test[:SCORED_IMAGES]
    about = {"test_images": len(test), "held_out": data.split.held_out}
    return about | bounds(model, data, test) | factor_scores(model, data)


def mean_elbo(model: Autoencoder, data: ImageSet, rows: Tensor) -> float:
    """Return the ELBO in nats, from one draw for each image."""
    generator = torch.Generator().manual_seed(3)
    elbos = [model.bounds(x.to(model.device), generator=generator)[0] for x in data.batches(rows)]
    return torch.cat(elbos).mean().item()


def bounds(model: Autoencoder, data: ImageSet, rows: Tensor) -> dict[str, float]:
    """Return the mean ELBO and the mean importance-weighted bound on log p(x), in nats.

    The second is the ELBO of all the images plus the gap between the two bounds on some of them.
    The gap varies far less between images than either bound does, so a few hundred are enough.
    """
    generator, gaps = torch.Generator().manual_seed(1), []
    for x in data.batches(rows[: max(2, IMPORTANCE_VALUES // math.prod(model.shape))]):
        loose, tight = model.bounds(x.to(model.device), IMPORTANCE_SAMPLES, generator=generator)
        gaps.append(tight - loose)
    elbo = mean_elbo(model, data, rows)
    return {"elbo": elbo, "log_likelihood": elbo + torch.cat(gaps).mean().item()}


def factor_scores(model: Autoencoder, data: ImageSet) -> dict[str, Any]:
    """Predict the test split's factors from its codes, with the training split's as the known."""
    train, validation, test = data.split._replace(test=data.split.test[:SCORED_IMAGES])
    scores: dict[str, Any] = {}
    if not data.factors or len(test) < 2 or not len(train):
        return scores
    validation = validation if len(validation) else train[9::10]
    known = train[~torch.isin(train, validation)][:REFERENCE_IMAGES]
    reference, scored = _coded(model, data, known), _coded(model, data, test)
    identity = next((name for name, column in data.factors.items() if _is_class(column)), None)
    appearance = list(range(model.sizes[0]))
    if isinstance(model, VAE) and identity is not None and len(validation):
        tuning = _coded(model, data, validation[:SCORED_IMAGES])
        appearance = best_dimensions(reference, tuning, identity, len(appearance))
    perspective = [i for i in range(sum(model.sizes)) if i not in appearance]
    scores["appearance_dimensions"] = appearance
    scores["factors"] = {
        name: {
            "measure": "accuracy" if _is_class(column) else "r2",
            "appearance": neighbour_score(reference, scored, name, appearance),
            "perspective": neighbour_score(reference, scored, name, perspective),
            "chance": _chance(reference.factors[name], scored.factors[name]),
        }
        for name, column in data.factors.items()
    }
    if data.kind == "dsprites" and len(test) >= 10:
        scores["dscore"] = dci(scored.codes, scored.factors).disentanglement
    elif identity is not None:
        scores["dscore"] = scores["factors"][identity]["appearance"]
    return scores


def neighbour_score(reference: Coded, scored: Coded, factor: str, dimensions: list[int]) -> float:
    """Return the accuracy, or for a number the R², of the five nearest reference codes."""
    known = reference.factors[factor]
    kind = KNeighborsClassifier if _is_class(known) else KNeighborsRegressor
    predictor = kind(min(NEIGHBOURS, len(known))).fit(reference.codes[:, dimensions], known)
    return float(predictor.score(scored.codes[:, dimensions], scored.factors[factor]))


def best_dimensions(reference: Coded, validation: Coded, factor: str, count: int) -> list[int]:
    """Choose the dimensions that best predict a factor, by beam search.

    The beam is wide enough to try every pair out of up to 12 dimensions; past that it is greedy.
    """
    total = reference.codes.shape[1]
    beam: list[tuple[int, ...]] = [()]
    for _ in range(count):
        grown = {
            tuple(sorted((*old, new))) for old in beam for new in range(total) if new not in old
        }
        beam = sorted(
            grown, key=lambda d: (-neighbour_score(reference, validation, factor, list(d)), d)
        )[: total if total <= 12 else 1]
    return list(beam[0])


@torch.no_grad()
def encode_all(model: Autoencoder, batches: Iterable[Tensor]) -> np.ndarray:
    """Return the appearance and perspective codes side by side, ``(N, A + P)``."""
    codes = [torch.cat(model.encode(images.to(model.device)), dim=1) for images in batches]
    return torch.cat(codes).cpu().numpy()


def _coded(model: Autoencoder, data: ImageSet, rows: Tensor) -> Coded:
    factors = {name: column[rows.numpy()] for name, column in data.factors.items()}
    return Coded(encode_all(model, data.batches(rows)), factors)


def _is_class(column: np.ndarray) -> bool:
    return column.dtype.kind != "f"


def _chance(known: np.ndarray, truth: np.ndarray) -> float:
    """Score the best guess that ignores the image."""
    if not _is_class(known):
        return 0.0
    classes, counts = np.unique(known, return_counts=True)
    return float(np.mean(truth == classes[counts.argmax()]))
