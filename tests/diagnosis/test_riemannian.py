"""The baselines on positive definite matrices, against other libraries or a known truth."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from pyriemann.geometry.distance import distance_logdet, pairwise_distance
from pyriemann.tangentspace import TangentSpace
from scipy.linalg import logm, subspace_angles
from scipy.optimize import minimize
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from bids_connharm import Cohort, InputError, make_classifier
from bids_connharm.diagnosis.baselines import leml, rsr, spdml
from bids_connharm.diagnosis.baselines.deepo2p import EPSILON, SecondOrderPooling


@pytest.fixture(scope="module")
def cohort():
    """Classes differ in the edge between the first two of six regions, and people in the last three."""
    rng, classes = np.random.default_rng(0), np.arange(48) % 2
    series = rng.normal(size=(48, 400, 6))
    series[..., 1] += (1.2 * classes - 0.6)[:, None] * series[..., 0]
    series[..., 3:] = series[..., 3:] @ rng.normal(size=(48, 3, 3))
    scans = pd.DataFrame({"participant_id": range(48), "diagnosis": classes, "age": rng.normal(40, 9, 48)})
    return Cohort.from_arrays(scans, "abcdef", timeseries=series)


@pytest.fixture(scope="module")
def shrunk(cohort):
    return (cohort.fc + np.eye(6)) / 2


def test_cdl_equals_scikit_learns_shrunk_discriminant_analysis_of_the_logarithms(cohort, shrunk):
    logs = TangentSpace().fit(np.eye(6)[None]).transform(shrunk)
    reference = LinearDiscriminantAnalysis("lsqr", shrinkage=21 / (21 + 48))
    expected = reference.fit(logs, cohort.scans["diagnosis"]).decision_function(logs)
    ratios = make_classifier("cdl").fit(cohort).decision_function(cohort) / expected

    assert ratios[0] > 0
    assert_allclose(ratios, ratios[0], rtol=1e-6)


def test_leml_reaches_the_minimum_that_scipy_finds_for_the_papers_objective(shrunk):
    logs = np.array([logm(matrix[:3, :3]) for matrix in shrunk])
    differences = np.r_[logs[:8] - logs[8:16], logs[:8] - logs[9:17]]
    alike = np.arange(16) < 8
    alike[[0, 1, 8]] ^= True  # so that some bounds are not met
    initial = np.array([np.trace(one @ one) for one in differences])
    bounds = initial.mean() + np.where(alike, -1, 1) * leml.MARGIN * initial.std()

    def objective(factor):
        metric = factor.reshape(3, 3).T @ factor.reshape(3, 3)
        distances = np.array([np.trace(metric @ one @ one) for one in differences])
        slack = np.where(alike, np.maximum(distances, bounds), np.minimum(distances, bounds)) / bounds
        return np.trace(metric) - np.log(np.linalg.det(metric)) + np.sum(slack - np.log(slack) - 1)

    expected = minimize(objective, np.eye(3).ravel()).x.reshape(3, 3)
    factor = leml.learn_metric(differences @ differences, alike)

    assert not np.allclose(expected, np.eye(3), atol=0.05)
    assert_allclose(factor.T @ factor, expected.T @ expected, atol=1e-3)


def test_leml_weighs_the_regions_that_tell_the_classes_apart(cohort):
    factor = make_classifier("leml").fit(cohort).factor_
    weights = (factor**2).sum(0)

    assert weights[:2].min() > 3 * weights[3:].max()


def test_spdml_finds_the_plane_in_which_the_classes_differ(cohort, shrunk):
    plane, signs = np.eye(6)[:, :2], 2 * cohort.scans["diagnosis"].to_numpy() - 1.0
    tilted = np.linalg.qr(plane + 0.3 * np.random.default_rng(0).normal(size=(6, 2)))[0]
    descended = spdml.learn_projection(shrunk, np.outer(signs, signs), tilted)
    fitted = make_classifier("spdml", width=2).fit(cohort).projection_

    assert subspace_angles(tilted, plane).max() > 0.4
    for projection in (descended, fitted):
        assert subspace_angles(projection, plane).max() < 0.15
        assert_allclose(projection.T @ projection, np.eye(2), atol=1e-12)


def test_rsr_gives_the_residuals_of_the_kernel_lasso(cohort, shrunk):
    model = make_classifier("rsr").fit(cohort)
    atoms, classes = np.concatenate(model.atoms_), np.repeat([0, 1], 8)
    kernel = np.exp(-rsr.KERNEL_RATE * pairwise_distance(atoms, metric="logdet", squared=True))
    similarity = np.exp([-rsr.KERNEL_RATE * distance_logdet(shrunk[0], atom, squared=True) for atom in atoms])
    similarity /= similarity.max()

    def residual(code):
        return code @ kernel @ code - 2 * code @ similarity

    def lasso(parts):  # The code is the difference of two non-negative parts.
        return residual(parts[:16] - parts[16:]) + 2 * rsr.SPARSITY * parts.sum()

    parts = minimize(lasso, np.zeros(32), method="SLSQP", bounds=[(0, None)] * 32, tol=1e-14).x
    code = parts[:16] - parts[16:]
    scores = model._raw_scores(cohort[[0]])[0]

    assert 0 < (np.abs(code) > 1e-6).sum() < 16
    expected = residual(code * (classes == 0)) - residual(code * (classes == 1))
    assert scores[1] - scores[0] == pytest.approx(expected, abs=1e-3)


def test_second_order_pooling_equals_the_logarithm_of_the_summed_outer_products():
    features = np.random.default_rng(0).normal(size=(7, 3))
    expected = logm(sum(np.outer(row, row) for row in features) + EPSILON * np.eye(3))
    pooled = SecondOrderPooling()(torch.tensor(features[None]))[0]

    assert_allclose(pooled, (expected * np.sqrt(2 - np.eye(3)))[np.triu_indices(3)], atol=1e-6)


@pytest.mark.parametrize("name", ["cdl", "leml", "spdml", "rsr"])
def test_a_continuous_target_is_refused(name, cohort):
    with pytest.raises(InputError, match=f"{name} needs classes"):
        make_classifier(name, target="age").fit(cohort)
