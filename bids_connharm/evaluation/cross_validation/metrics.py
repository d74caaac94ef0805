"""Metrics of out-of-fold predictions, computed for many resampling draws at once.

A row is one prediction of one scan. ``weights`` has shape (n_draws, n_rows). ``truth`` holds class indices or
the continuous target, in that shape or in (n_rows,). ``strata`` gives each row a code, and only rows with the
same code are compared with each other. A metric that is undefined in a draw is NaN.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array
from scipy.special import log_softmax

from bids_connharm.diagnosis.calibration import class_probabilities

N_CALIBRATION_BINS = 5  # of equal width, between the probabilities 0 and 1


@dataclass(frozen=True)
class HeldOutPredictions:
    """One classifier's out-of-fold predictions of the labelled scans.

    Attributes
    ----------
    decision_scores, prior
        Shape (n_rows, n_outputs). A single output means a continuous target.
    pooled_strata
        The strata of the pooled metrics: usually the folds.
    site_strata
        The strata of the within-site metrics: each site in each fold.
    """

    decision_scores: np.ndarray
    prior: np.ndarray
    pooled_strata: np.ndarray
    site_strata: np.ndarray

    @classmethod
    def with_guesses(
        cls,
        decision_scores: np.ndarray,
        prior: np.ndarray,
        pooled_strata: np.ndarray,
        site_strata: np.ndarray,
    ) -> Self:
        """Treat a row without a prediction as a guess: all classes tie, or the training mean is predicted."""
        decision_scores = np.nan_to_num(decision_scores)
        if decision_scores.shape[1] > 1:
            decision_scores = log_softmax(decision_scores, axis=1)
        return cls(decision_scores, prior, pooled_strata, site_strata)

    @property
    def n_outputs(self) -> int:
        return self.decision_scores.shape[1]

    @property
    def continuous(self) -> bool:
        return self.n_outputs == 1

    @property
    def within_site_metric(self) -> str:
        """The name of the metric that ``within_site_score`` gives, and on which models are tested."""
        return "r_within_site" if self.continuous else "auc_within_site"

    @property
    def probabilities(self) -> np.ndarray:
        return class_probabilities(self.decision_scores, self.prior)

    @property
    def predicted(self) -> np.ndarray:
        """The predicted classes, one-hot. Classes that tie for the highest decision score share the 1."""
        is_highest = self.decision_scores == self.decision_scores.max(1, keepdims=True)
        return is_highest / is_highest.sum(1, keepdims=True)

    def take(self, rows: np.ndarray) -> "HeldOutPredictions":
        return HeldOutPredictions(
            self.decision_scores[rows], self.prior[rows], self.pooled_strata[rows], self.site_strata[rows]
        )

    def within_site_score(self, truth: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The correlation, or the mean AUC over classes, within sites. The shape is (n_draws,)."""
        if self.continuous:
            return stratified_correlation(self.decision_scores[:, 0], truth, weights, self.site_strata)
        return _mean_of_defined(self._class_aucs(truth, weights, self.site_strata))

    def class_metrics(self, truth: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
        """Metrics of shape (n_draws, n_classes). A class that is never predicted has precision zero."""
        actual, predicted = np.eye(self.n_outputs)[truth], self.predicted
        n_correct = weights @ (actual * predicted)
        n_actual, n_predicted = weights @ actual, weights @ predicted
        return {
            "auc": self._class_aucs(truth, weights, self.pooled_strata),
            "recall": _divide_or_nan(n_correct, n_actual),
            "precision": np.nan_to_num(_divide_or_nan(n_correct, n_predicted)),
            "f1": _divide_or_nan(2 * n_correct, n_actual + n_predicted),
        }

    def overall_metrics(self, truth: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
        """Metrics of shape (n_draws,)."""
        shares = _divide_or_nan(weights, weights.sum(1, keepdims=True))
        if self.continuous:
            errors = (self.decision_scores + self.prior)[:, 0] - truth
            variance = (shares * (truth - (shares @ truth)[:, None]) ** 2).sum(1)
            return {
                "r": stratified_correlation(self.decision_scores[:, 0], truth, weights, self.pooled_strata),
                "r_within_site": self.within_site_score(truth, weights),
                "r2": 1 - _divide_or_nan(shares @ errors**2, variance),
                "mae": shares @ np.abs(errors),
            }
        by_class = self.class_metrics(truth, weights)
        macro = {name: values.mean(1) for name, values in by_class.items()}
        actual, probabilities = np.eye(self.n_outputs)[truth], self.probabilities
        calibration_errors = [
            np.abs(sum_by_code(shares * (probability - is_member), calibration_bins(probability))).sum(1)
            for probability, is_member in zip(probabilities.T, actual.T, strict=True)
        ]
        return {
            "auc": _mean_of_defined(by_class["auc"]),
            "auc_within_site": self.within_site_score(truth, weights),
            "balanced_accuracy": macro["recall"],
            "accuracy": shares @ (actual * self.predicted).sum(1),
            "recall": macro["recall"],
            "precision": macro["precision"],
            "f1": macro["f1"],
            "brier": shares @ ((probabilities - actual) ** 2).sum(1) / 2,
            "calibration_error": np.mean(calibration_errors, axis=0),
        }

    def _class_aucs(self, truth: np.ndarray, weights: np.ndarray, strata: np.ndarray) -> np.ndarray:
        """The AUC of each class against the rest, of shape (n_draws, n_classes)."""
        scores = self.decision_scores
        if self.n_outputs == 2:
            auc = stratified_auc(scores[:, 0] - scores[:, 1], truth == 0, weights, strata)
            return np.column_stack([auc, auc])
        return np.column_stack(
            [stratified_auc(column, truth == code, weights, strata) for code, column in enumerate(scores.T)]
        )


def stratified_auc(
    scores: np.ndarray, positive: np.ndarray, weights: np.ndarray, strata: np.ndarray
) -> np.ndarray:
    """The weighted share of positive-negative pairs from one stratum in the right order; ties count half."""
    # A level is one distinct score in one stratum. Levels are sorted by stratum, and then by score.
    ranks = np.unique(scores, return_inverse=True)[1]
    levels, level_of_row = np.unique(strata * len(scores) + ranks, return_inverse=True)
    stratum_of_level = levels // len(scores)
    positives = sum_by_code(weights * positive, level_of_row)
    negatives = sum_by_code(weights * ~positive, level_of_row)
    negatives_before = negatives.cumsum(1) - negatives
    stratum_start = np.searchsorted(stratum_of_level, stratum_of_level)
    negatives_outranked = negatives_before - negatives_before[:, stratum_start] + negatives / 2
    n_pairs = (sum_by_code(positives, stratum_of_level) * sum_by_code(negatives, stratum_of_level)).sum(1)
    return _divide_or_nan((positives * negatives_outranked).sum(1), n_pairs)


def stratified_correlation(
    scores: np.ndarray, truth: np.ndarray, weights: np.ndarray, strata: np.ndarray
) -> np.ndarray:
    """Weighted Pearson correlation after centring within strata; zero if the scores do not vary."""
    stratum_weights = sum_by_code(weights, strata)

    def centre_within_strata(values: np.ndarray) -> np.ndarray:
        values = _z_scores(values)  # so that the thresholds below do not depend on the unit
        means = np.nan_to_num(_divide_or_nan(sum_by_code(weights * values, strata), stratum_weights))
        return values - means[:, strata]

    x, y = centre_within_strata(scores), centre_within_strata(truth)
    xx, xy, yy = ((weights * product).sum(1) for product in (x * x, x * y, y * y))
    r = np.where(xx > 1e-12, _divide_or_nan(xy, np.sqrt(xx * yy)), 0)
    return np.where(yy > 1e-12, r, np.nan)


def calibration_bins(probabilities: np.ndarray) -> np.ndarray:
    """The index of the bin in which each probability lies."""
    return np.minimum(probabilities * N_CALIBRATION_BINS, N_CALIBRATION_BINS - 1).astype(int)


def sum_by_code(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Add up the columns that share a code."""
    return values @ csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes)))


def _z_scores(values: np.ndarray) -> np.ndarray:
    """Standardize values; constant ones are only centred."""
    centred = values - values.mean()
    return centred if np.ptp(values) == 0 else centred / values.std()


def _mean_of_defined(aucs: np.ndarray) -> np.ndarray:
    """Each draw's mean AUC, over the classes that it has pairs for."""
    return _divide_or_nan(np.nansum(aucs, axis=1), np.isfinite(aucs).sum(1))


def _divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator > 0, denominator, np.nan)
