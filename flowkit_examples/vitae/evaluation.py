"""Scores of a trained model: bounds on the likelihood, and what each code knows of each factor."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from torch import Tensor

from flowkit.metrics import dci
from flowkit_examples.data.sets.mnist import perturb
from flowkit_examples.vitae.autoencoder import Autoencoder
from flowkit_examples.vitae.baselines import VAE
from flowkit_examples.vitae.data import ImageSet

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
def evaluate(model: Autoencoder, data: ImageSet, elbo_only: bool = False) -> dict[str, Any]:
    """Score a model on the test split. Predictors are fitted on the training split."""
    train, validation, test = data.split._replace(test=data.split.test[:SCORED_IMAGES])
    scores: dict[str, Any] = {"test_images": len(test), "held_out": data.split.held_out}
    scores |= {"elbo": mean_elbo(model, data, test)} if elbo_only else likelihood(model, data, test)
    if not data.factors or len(test) < 2:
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
    if data.kind == "mnist":
        scores["paired_r2"] = paired_r2(model, data, perspective)
    return scores


def mean_elbo(model: Autoencoder, data: ImageSet, rows: Tensor) -> float:
    """Return the ELBO in nats, from one draw for each image."""
    generator, device = torch.Generator().manual_seed(3), _device(model)
    elbos = [model.bounds(x.to(device), generator=generator)[0] for x in data.batches(rows)]
    return torch.cat(elbos).mean().item()


def likelihood(model: Autoencoder, data: ImageSet, rows: Tensor) -> dict[str, float]:
    """Return the mean ELBO and the mean importance-weighted bound on log p(x), in nats.

    The second is the ELBO of all the images plus the gap between the two bounds on some of them.
    The gap varies far less between images than either bound does, so a few hundred are enough.
    """
    generator, device = torch.Generator().manual_seed(1), _device(model)
    gaps = []
    for images in data.batches(rows[: max(2, IMPORTANCE_VALUES // int(np.prod(model.shape)))]):
        loose, tight = model.bounds(images.to(device), IMPORTANCE_SAMPLES, generator=generator)
        gaps.append(tight - loose)
    elbo = mean_elbo(model, data, rows)
    return {"elbo": elbo, "log_likelihood": elbo + torch.cat(gaps).mean().item()}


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


def paired_r2(model: Autoencoder, data: ImageSet, dimensions: list[int]) -> dict[str, float]:
    """Perturb each image twice, and regress the change in pose on the change in its code.

    A writer's own slant hides the applied rotation, and cancels in the difference.
    """
    generator = torch.Generator().manual_seed(2)

    def changes(rows: Tensor) -> tuple[np.ndarray, np.ndarray]:
        codes, poses = [], []
        for chunk in data.chunks(rows[:SCORED_IMAGES]):
            (first, start), (second, end) = (perturb(data.read(chunk), generator) for _ in "12")
            codes.append(encode_all(model, [second]) - encode_all(model, [first]))
            poses.append((end - start).numpy())
        return np.concatenate(codes)[:, dimensions], np.concatenate(poses)

    regression = LinearRegression().fit(*changes(data.split.train))
    codes, poses = changes(data.split.test)
    scores = r2_score(poses, regression.predict(codes), multioutput="raw_values")
    return dict(zip(("rotation", "x", "y"), scores.tolist(), strict=True))


@torch.no_grad()
def encode_all(model: Autoencoder, batches: Iterable[Tensor]) -> np.ndarray:
    """Return the appearance and perspective codes side by side, ``(N, A + P)``."""
    codes = [torch.cat(model.encode(images.to(_device(model))), dim=1) for images in batches]
    return torch.cat(codes).cpu().numpy()


def _coded(model: Autoencoder, data: ImageSet, rows: Tensor) -> Coded:
    factors = {name: column[rows.numpy()] for name, column in data.factors.items()}
    return Coded(encode_all(model, data.batches(rows)), factors)


def _device(model: Autoencoder) -> torch.device:
    return next(model.parameters()).device


def _is_class(column: np.ndarray) -> bool:
    return column.dtype.kind != "f"


def _chance(known: np.ndarray, truth: np.ndarray) -> float:
    """Score the best guess that ignores the image."""
    if not _is_class(known):
        return 0.0
    classes, counts = np.unique(known, return_counts=True)
    return float(np.mean(truth == classes[counts.argmax()]))
