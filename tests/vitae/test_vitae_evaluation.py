import dataclasses

import numpy as np
import pytest
import torch

from benchmarks.vitae_table import paired_r2
from flowkit_examples.data.split import Split
from flowkit_examples.vitae.data import ImageSet, open_images
from flowkit_examples.vitae.models.base import Autoencoder, Draw, Sizes
from flowkit_examples.vitae.models.baselines import VAE
from flowkit_examples.vitae.recipe import Train
from flowkit_examples.vitae.scoring import Coded, best_dimensions, evaluate


class Oracle(Autoencoder):
    """Has the codes that a function gives. It decodes to grey, from a posterior of N(1, 1)."""

    def __init__(self, shape, codes):
        super().__init__(shape, 2, 2, False)
        self.codes, self.anchor = codes, torch.nn.Parameter(torch.zeros(1))

    def infer(self, images, noise):
        ones = torch.ones_like(noise[:, :1])
        return (Draw(ones, ones, ones + noise[:, :1]),)

    def encode(self, images):
        return self.codes(images).chunk(2, dim=1)

    def logits(self, appearance, perspective):
        return torch.zeros(len(appearance), *self.shape)


def four_pixels(class_at, number_at):
    """Noise, but for one pixel that shows a class and one that shows a number."""
    images, classes = torch.rand(1500, 4), torch.randint(4, (1500,))
    images[:, class_at] = classes / 3
    factors = {"number": images[:, number_at].numpy(), "class": classes.numpy()}
    splits = torch.arange(1500).split(500)
    return ImageSet(
        "files", 1500, lambda rows: images[rows].view(-1, 1, 2, 2), Split(*splits), factors
    )


def test_scores_of_a_model_whose_answers_are_known():
    scores = evaluate(Oracle((1, 2, 2), torch.nn.Flatten()), four_pixels(0, 3))
    # The decoder ignores the code, so log p(x) is that of four coins. The posterior costs 1/2.
    assert scores["elbo"] == pytest.approx(4 * np.log(0.5) - 0.5, abs=0.12)
    assert scores["log_likelihood"] - scores["elbo"] == pytest.approx(0.5, abs=0.03)
    classes, number = scores["factors"]["class"], scores["factors"]["number"]
    assert scores["dscore"] == classes["appearance"] == 1
    assert classes["perspective"] == pytest.approx(0.25, abs=0.06)
    assert classes["chance"] == pytest.approx(0.25, abs=0.06)
    assert number["perspective"] > 0.99 and number["appearance"] < 0.05


def test_only_a_baseline_may_choose_its_dimensions_and_never_on_the_test_split():
    data = four_pixels(3, 0)
    assert evaluate(Oracle((1, 2, 2), torch.nn.Flatten()), data)["dscore"] < 0.35
    baseline = VAE("vae", Sizes(width=1 / 32, appearance=1, perspective=3), (1, 2, 2))
    baseline.encode = lambda images: images.flatten(1).split([1, 3], dim=1)
    scores = evaluate(baseline, data)
    assert (scores["appearance_dimensions"], scores["dscore"]) == ([3], 1)

    def misleading(rows):
        images = data.read(rows)
        return torch.where((rows >= 1000).view(-1, 1, 1, 1), images.flip(2, 3), images)

    scores = evaluate(baseline, dataclasses.replace(data, read=misleading))
    assert scores["appearance_dimensions"] == [3] and scores["dscore"] < 0.35


def test_the_best_pair_is_found_though_neither_dimension_helps_alone():
    codes = np.random.default_rng(0).normal(size=(1000, 6))
    parity = (codes[:, 1] * codes[:, 4] > 0).astype(int)
    codes[:, 0] += parity  # The best single dimension is a decoy.
    halves = [Coded(codes[half::2], {"parity": parity[half::2]}) for half in (0, 1)]
    assert best_dimensions(*halves, "parity", 2) == [1, 4]


def test_paired_r2_credits_the_centre_of_mass_with_the_shifts_alone(idx_folder):
    def centre(images):
        mass = images[:, 0] / images.sum((1, 2, 3))[:, None, None]
        xy = torch.stack([mass.sum(axis) @ torch.arange(14.0) for axis in (1, 2)], dim=1)
        return torch.cat([torch.zeros_like(xy), xy], dim=1)

    data = open_images(Train(data=str(idx_folder)))
    scores = paired_r2(Oracle(data.shape, centre), data, [2, 3])
    assert scores["x"] > 0.999 and scores["y"] > 0.999 and scores["rotation"] < 0.3


def test_the_dscore_of_sprites_is_their_disentanglement(monkeypatch):
    monkeypatch.setattr("flowkit_examples.vitae.scoring.IMPORTANCE_SAMPLES", 2)
    data = open_images(Train(data="dsprites"))
    table = torch.from_numpy(np.stack([*data.factors.values()], 1)[:, [0, 1, 3, 4]]).float()
    data = dataclasses.replace(
        data,
        read=lambda rows: table[rows].view(-1, 1, 2, 2) / 31,
        split=Split(*(rows[:300] for rows in data.split)),
        factors={name: data.factors[name] for name in ("shape", "scale", "x", "y")},
    )
    mixing = torch.linalg.qr(torch.randn(4, 4)).Q / table.std(0)[:, None]
    assert evaluate(Oracle(data.shape, torch.nn.Flatten()), data)["dscore"] > 0.98
    assert evaluate(Oracle(data.shape, lambda x: x.flatten(1) @ mixing), data)["dscore"] < 0.5
