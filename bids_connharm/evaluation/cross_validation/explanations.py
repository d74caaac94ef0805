"""Averaging a classifier's explanations over folds, and measuring how well the folds agree."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from bids_connharm.diagnosis.target import is_categorical

TOP_FRACTION = 0.1  # ``top_share`` is the share of folds in which a row is in this top fraction of its table.
# The tables whose values have a sign, and the keys that divide each into maps, which are ranked apart.
SIGNED_TABLES = {"edge_pattern": ("modality", "outcome")}


def explanation_tables(
    explanations: Mapping[str, list[pd.DataFrame]], scan_ids: pd.DataFrame, target: pd.Series
) -> dict[str, pd.DataFrame]:
    """Average each explanation over its folds' tables, whose columns are ``value`` and its keys.

    The key ``scan``, a row of the cohort, is replaced by that row of ``scan_ids``. Such a table is also
    averaged over the people of each class, as ``<name>_by_class``. The other tables get ``top_share``, and a
    row in ``explanation_stability``. A signed table is ranked by magnitude, and gets ``sign_share`` too: the
    share of folds that agree with the sign of the mean.
    """
    tables, stability = {}, []
    for title, folds in explanations.items():
        keys = [column for column in folds[0] if column != "value"]
        if "scan" in keys:
            by_key = pd.concat(folds).groupby(keys, sort=False, dropna=False)
            table = by_key["value"].agg(value="mean", sd="std").reset_index()
            table = table.sort_values("scan", kind="stable", ignore_index=True)
            tables[f"{title}_by_class"] = _class_means(table, scan_ids["participant_id"], target)
            tables[title] = scan_ids.iloc[table.pop("scan")].reset_index(drop=True).join(table)
        else:
            by_fold = _side_by_side(folds, keys)
            tables[title] = _fold_summary(by_fold, SIGNED_TABLES.get(title))
            agreement = _mean_rank_correlation(by_fold)
            stability.append({"table": title, "rank_correlation": agreement, "n_folds": len(folds)})
    if stability:
        tables["explanation_stability"] = pd.DataFrame(stability)
    return tables


def _side_by_side(folds: list[pd.DataFrame], keys: list[str]) -> pd.DataFrame:
    """The values, indexed by their keys, with a column for each fold. Stacking would repeat the keys."""
    return pd.concat([fold.set_index(keys)["value"] for fold in folds], axis=1, ignore_index=True, sort=False)


def _fold_summary(by_fold: pd.DataFrame, map_keys: Sequence[str] | None) -> pd.DataFrame:
    """Each row's mean, SD and agreement between folds. ``map_keys`` divide a signed table into its maps."""
    table = pd.DataFrame({"value": by_fold.mean(axis=1), "sd": by_fold.std(axis=1)}).reset_index()
    maps = table.groupby(list(map_keys)).ngroup().to_numpy() if map_keys else np.zeros(len(table))
    n_top = np.zeros(len(table))
    for _, values in by_fold.items():
        by_map = values.abs().groupby(maps)
        ranks = by_map.rank(ascending=False, method="max")
        n_top += (ranks <= np.ceil(TOP_FRACTION * by_map.transform("count"))).to_numpy()
    table["top_share"] = n_top / by_fold.shape[1]
    if map_keys:
        table["sign_share"] = (by_fold.to_numpy() * table[["value"]].to_numpy() > 0).mean(axis=1)
    return table


def _mean_rank_correlation(by_fold: pd.DataFrame) -> float:
    """The mean of Spearman's correlation over the pairs of columns for which it is defined."""
    pairs = by_fold.rank().corr().to_numpy()[np.triu_indices(by_fold.shape[1], 1)]
    return pd.Series(pairs).mean()


def _class_means(table: pd.DataFrame, people: pd.Series, target: pd.Series) -> pd.DataFrame:
    """Means over labelled people, each of whom counts once. A continuous target has the one class ``all``."""
    classes = target if is_categorical(target) else pd.Series("all", target.index).where(target.notna())
    labelled_scans = pd.DataFrame({"class": classes, "person": pd.factorize(people)[0]}).dropna()
    keys = ["class", *table.columns.drop(["scan", "value", "sd"])]
    labelled = table.join(labelled_scans, on="scan", how="inner")
    by_person = labelled.groupby([*keys, "person"], sort=False)["value"].mean()
    means = by_person.groupby(keys, sort=False).agg(value="mean", n_people="count").reset_index()
    return means.astype({"class": str}).sort_values("class", kind="stable", ignore_index=True)
