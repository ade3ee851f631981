import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import mutual_info_score

from flowkit.metrics import (
    beta_vae_score,
    dci,
    dci_from_importances,
    factor_vae_score,
    judge_scores,
    mig,
    probe_accuracy,
    sap,
)

PAIRS = np.array(list(itertools.product(range(4), repeat=2)))
GRID = np.array(list(itertools.product(np.linspace(-1, 2, 40), repeat=2)))


@pytest.mark.parametrize(
    ("extra", "expected"),
    [([], 1), ([np.full(16, 0.1)], 1), ([PAIRS[:, 0]], 0.5), ([PAIRS[:, 0] // 2], 0.75)],
)
def test_mig_of_known_codes_in_any_order(extra, expected):
    codes = np.column_stack([PAIRS, *extra]).astype(float)
    rows = np.random.default_rng(0).permutation(16)
    for order in itertools.permutations(range(codes.shape[1])):
        assert mig(codes[rows][:, order], PAIRS[rows, ::-1]) == pytest.approx(expected)


@settings(max_examples=20)
@given(st.integers(0, 1000), st.integers(2, 12))
def test_mig_agrees_with_scikit_learn(seed, bins):
    rng = np.random.default_rng(seed)
    factors = rng.integers(-2, 3, (200, 2))
    codes = factors @ rng.normal(size=(2, 3)) + rng.normal(size=(200, 3))
    binned = [np.digitize(code, np.histogram_bin_edges(code, bins)[1:-1]) for code in codes.T]
    gaps = []
    for factor in factors.T:
        *_, second, first = sorted(mutual_info_score(factor, code) for code in binned)
        gaps.append((first - second) / mutual_info_score(factor, factor))
    assert mig(codes, factors, bins) == pytest.approx(np.mean(gaps))


def test_continuous_factors():
    assert mig(GRID, GRID) == pytest.approx(1)
    scores = dci(GRID, GRID)
    assert min(scores.disentanglement, scores.completeness, scores.informativeness) > 0.99


def test_a_mapping_mixes_classes_and_continuous_factors():
    rng = np.random.default_rng(0)
    shape, size = rng.integers(0, 3, 300), rng.random(300)
    factors = {"shape": np.array(["square", "heart", "oval"])[shape], "size": size}
    codes = np.column_stack([size, rng.random(300), shape])
    scores = dci(codes, factors)
    np.testing.assert_allclose(scores.importances, [[0, 1], [0, 0], [1, 0]], atol=0.01)
    assert scores.informativeness > 0.99
    assert mig(codes, factors, bins=4) > 0.95


def test_dci_of_rotated_codes_is_informative_but_entangled_in_any_units():
    factors = np.random.default_rng(0).normal(size=(400, 2))
    codes = factors @ [[1, 1], [-1, 1]]
    scores = dci(codes, factors)
    assert scores.disentanglement < 0.05
    assert scores.informativeness > 0.9
    tiny = dci(codes * 2.0**-40, factors * 2.0**-40)
    np.testing.assert_allclose(tiny.importances, scores.importances)


def test_informativeness_is_held_out():
    rng = np.random.default_rng(0)
    assert dci(rng.random((400, 3)), rng.integers(0, 4, 400)).informativeness < 0.4


@pytest.mark.parametrize(
    ("importances", "disentanglement", "completeness"),
    [
        ([[0.8, 0.2], [0.2, 0.8]], 0.278072, 0.278072),
        ([[0.8, 0.2], [0.2, 0.8], [0, 0], [0, 0]], 0.278072, 0.639036),
        ([[0.5], [0.5]], 1, 0),
        ([[0, 0], [0, 0]], 0, 0),
    ],
)
def test_dci_from_importances(importances, disentanglement, completeness):
    scores = dci_from_importances(importances)
    assert scores.disentanglement == pytest.approx(disentanglement, abs=1e-6)
    assert scores.completeness == pytest.approx(completeness, abs=1e-6)


@pytest.mark.parametrize("score", [beta_vae_score, factor_vae_score])
def test_fixed_factor_scores_run_from_chance_to_one_in_any_units(score):
    rng = np.random.default_rng(0)
    factors = {"a": rng.integers(0, 4, 3000), "b": rng.random(3000), "c": rng.integers(0, 2, 3000)}
    codes = np.column_stack([factors["c"], rng.normal(size=3000), factors["a"], factors["b"]])
    assert score(codes * 1e-9, factors) == 1
    assert score(rng.normal(size=(3000, 4)), factors) == pytest.approx(1 / 3, abs=0.1)


def test_factor_vae_catches_the_missing_factor_that_beta_vae_does_not():
    """Kim and Mnih's failure case: the last factor is known by elimination."""
    factors = np.random.default_rng(0).integers(0, 4, (2000, 3))
    assert beta_vae_score(factors[:, :2], factors) == 1
    assert factor_vae_score(factors[:, :2], factors) == pytest.approx(2 / 3)


def test_factor_vae_leaves_out_collapsed_codes():
    factors = np.tile(PAIRS, (20, 1))
    codes = factors * [1, 0.01]
    assert factor_vae_score(codes, factors) == 0.5
    assert factor_vae_score(codes, factors, threshold=0) == 1
    assert factor_vae_score(np.full((320, 2), 0.1), factors) == 0


def test_sap_is_the_gap_in_r_squared_or_in_balanced_accuracy():
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(300, 2))
    codes = factors @ rng.normal(size=(2, 3)) + rng.normal(size=(300, 3))
    fits = np.sort([[stats.linregress(z, v).rvalue ** 2 for z in codes.T] for v in factors.T])
    assert sap(codes * 1e-9, factors) == pytest.approx(np.mean(fits[:, -1] - fits[:, -2]))
    classes = rng.choice(4, 400, p=[0.55, 0.15, 0.15, 0.15])
    assert sap(np.column_stack([classes * 3 % 4, np.ones(400)]), classes) == pytest.approx(0.75)
    assert sap(np.column_stack([classes, -classes]), classes) == 0


def test_probe_finds_a_small_code_beside_a_large_one():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, 200)
    codes = np.column_stack([labels * 1e-6, rng.normal(size=200) * 1e3, np.full(200, 0.1)])
    assert probe_accuracy(codes, labels) == 1


def test_probe_cannot_memorise_groups_that_stay_whole():
    groups = np.repeat(np.arange(50), 8)
    codes, labels = np.eye(50)[groups], groups % 5
    assert probe_accuracy(codes, labels) == 1
    assert probe_accuracy(codes, labels, groups=groups) <= 0.2


def test_probe_that_saw_one_class_predicts_it():
    assert probe_accuracy([[0.0], [1.0]], [0, 1]) == 0


def test_judge_scores_agree_with_the_mean_kl():
    p = np.random.default_rng(0).dirichlet([0.3, 0.5, 1], 50)
    scores = judge_scores(p)
    assert scores.inception_score == pytest.approx(
        math.exp(stats.entropy(p, p.mean(0), axis=1).mean())
    )
    assert scores.intra_entropy == pytest.approx(stats.entropy(p, axis=1).mean())
    assert scores.inter_entropy == pytest.approx(stats.entropy(p.mean(0)))
    assert judge_scores(np.eye(6)).inception_score == pytest.approx(6)


def test_tensors_of_any_precision_and_with_gradients():
    codes = torch.tensor(PAIRS, dtype=torch.bfloat16, requires_grad=True)
    assert mig(codes, torch.tensor(PAIRS, dtype=torch.uint8)) == pytest.approx(1)
    flat = torch.zeros(4, 3, dtype=torch.bfloat16).softmax(1)
    assert judge_scores(flat).intra_entropy == pytest.approx(math.log(3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mig(PAIRS, PAIRS.T), "items come first"),
        (lambda: mig(PAIRS, np.zeros(16)), "factor 0 to vary"),
        (lambda: mig(PAIRS, PAIRS, bins=1), "at least 2"),
        (lambda: mig(np.zeros((16, 2, 2)), PAIRS), r"\(items, codes\)"),
        (lambda: mig([[0.0], [math.nan]], [0, 1]), "in row 1"),
        (lambda: dci(PAIRS[:5], PAIRS[:5]), "at least 10 items"),
        (lambda: beta_vae_score(PAIRS, PAIRS[:, 0]), "at least 2 factors"),
        (lambda: factor_vae_score(PAIRS, np.arange(32).reshape(16, 2)), "share a value"),
        (lambda: dci_from_importances([[1, -1]]), "absolute values"),
        (lambda: probe_accuracy(PAIRS, PAIRS[:, 0] / 2), "to be classes"),
        (lambda: probe_accuracy(PAIRS, PAIRS[:, 0], groups=[0] * 16), "2 groups"),
        (lambda: judge_scores([[2.0, -1.0]]), "softmax"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
