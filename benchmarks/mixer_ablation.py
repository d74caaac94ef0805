"""What each part of the default mixer is worth, and what the parts that were left out would be.

To afford many variants, each view's features are computed once, relative to the mean of all of a set's scans.
That uses no label. The head is the mixer's own, and is fitted and tuned inside each of five folds of people.
"""

from functools import cache

import numpy as np
import pandas as pd
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold

from benchmarks._harness import as_cohort, reference_tool
from bids_connharm import simulate_study
from bids_connharm.core.correlations import spectral
from bids_connharm.core.edges import to_edges, to_matrices
from bids_connharm.diagnosis.features import impute_edges, shrink_to_identity
from bids_connharm.diagnosis.mixer import branches
from bids_connharm.diagnosis.mixer.head import PENALTIES, choose_on_evidence
from bids_connharm.diagnosis.mixer.wavelets import ConnectomeTemplate, Harmonics, sc_levels
from bids_connharm.diagnosis.ridge import GroupedRidge, gram_matrix
from bids_connharm.diagnosis.target import TrainingLabels, read_target

SIMULATED = "simulated"
# Each column's data set, target and number of repeats.
TASKS = {
    "Lausanne": ("lausanne_schizophrenia", "diagnosis", 3),
    "NKI age": ("nki_rockland", "age", 3),
    "NKI sex": ("nki_rockland", "sex", 3),
    "Ghent age": ("ghent_tumour", "age", 3),
    "Ghent sex": ("ghent_tumour", "sex", 3),
    "NIMH tasks": ("nimh_multitask", "task", 3),
    "ABIDE": ("abide1_ho", "diagnosis", 1),
    "NeuroData age": ("neurodata_retest", "age", 3),
    "NeuroData sex": ("neurodata_retest", "sex", 3),
    "HCP sex": ("hcp_schaefer200", "sex", 3),
    "Coupling": (SIMULATED, "diagnosis", 1),
}
MIXER = {"views": ("structure", "function"), "coupling": "on evidence", "pool_sites": True, "tuned": True}
VARIANTS = {
    "`mixer`": {},
    "No wavelets": {"views": ("structure", "unfiltered")},
    "No `structure`": {"views": ("function",)},
    "No `function`": {"views": ("structure",)},
    "No `coupling`": {"coupling": "never"},
    "`coupling` always": {"coupling": "always"},
    "SC divided by its own level": {"views": ("relative structure", "function")},
    "Log SC": {"views": ("log structure", "function")},
    "Site intercepts in the final fit": {"pool_sites": False},
    "The default penalty always": {"tuned": False},
    "Adding unfiltered FC": {"views": ("structure", "function", "unfiltered")},
    "Adding FC filtered twice": {"views": ("structure", "function", "filtered twice")},
    "Adding the heat kernel itself": {"views": ("structure", "function", "heat kernel")},
    "Adding FC smoothed on the template": {"views": ("structure", "function", "smoothed")},
}
ONE_MODALITY_VIEWS = {
    "sc": ("structure", "relative structure", "log structure", "heat kernel"),
    "fc": ("function", "smoothed"),
}


@cache
def cohort_of(data):
    if data == SIMULATED:
        return simulate_study({"A": 150}, 40, site_effect=0, disease_effect=0, coupling_effect=0.5).cohort
    study = reference_tool("study").load(data)
    if data == "neurodata_retest":
        study = study.take(
            study.scans[["age", "sex"]].notna().all(axis=1) & ~study.scans["participant_id"].duplicated()
        )
    return as_cohort(study)


def view_features(cohort, view):
    template = ConnectomeTemplate.fit(cohort)
    if view in branches.BRANCHES:
        levels = (
            np.quantile(sc_levels(cohort.edges["sc"]), [0, 0.5, 1]).tolist() if "sc" in cohort.edges else None
        )
        return branches.FeatureExtractor(template, levels, "cpu").features(cohort, [view])
    if view == "unfiltered":
        return view_features(cohort.only("fc"), "function")
    if view == "smoothed":
        [kernel] = Harmonics.from_graphs(template.graph[None]).heat_kernel(branches.WAVELET_SCALE)
        return to_edges(kernel @ to_matrices(view_features(cohort, "unfiltered")) @ kernel)
    sc, roots = cohort.edges["sc"], template.graphs(cohort)
    if view == "relative structure":
        return roots
    if view == "log structure":
        return np.log1p(sc / np.median(sc[sc > 0]))
    if view == "heat kernel":
        return to_edges(Harmonics.from_graphs(roots).heat_kernel(branches.WAVELET_SCALE))
    graphs = to_matrices(roots).astype(np.float32)
    signals = shrink_to_identity(impute_edges(cohort.edges["fc"], template.fc)).astype(np.float32)
    filtered = branches.scatter(
        branches.scatter(branches.without_negative_eigenvalues(signals), graphs), graphs
    )
    reference = filtered.mean(0)
    return to_edges(branches.cayley_tangent(filtered, reference, spectral(reference, np.sqrt)))


@cache
def kernel(data, view):
    """The view's Gram matrix, at a total variance of one."""
    gram = gram_matrix(view_features(cohort_of(data), view))
    return gram / gram.diagonal().mean()


def as_features(gram):
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    return eigenvectors * np.sqrt(eigenvalues.clip(0))


@cache
def score(task, views, coupling, pool_sites, tuned):
    """AUC for two classes, balanced accuracy for more, and correlation for a continuous target."""
    data, column, repeats = TASKS[task]
    scans = cohort_of(data).scans
    target, continuous = read_target(scans, column), column == "age"
    codes = target.to_numpy() if continuous else target.cat.codes.to_numpy()
    grams = [sum(kernel(data, view) for view in views) / len(views)]
    if coupling != "never":
        grams.append(grams[0] + kernel(data, "coupling"))
    designs = [as_features(gram) for gram in grams[coupling == "always" :]]
    penalties, values = PENALTIES if tuned else PENALTIES[:1], []
    for seed in range(repeats):
        folds = (GroupKFold if continuous else StratifiedGroupKFold)(5, shuffle=True, random_state=seed)
        for seen, unseen in folds.split(codes, codes, scans["participant_id"]):
            ridge = GroupedRidge(TrainingLabels.from_target(scans.iloc[seen], target.iloc[seen]))
            path = [each for x in designs for each in ridge.path(x[seen], penalties, pool_sites=pool_sites)]
            chosen = choose_on_evidence(path, ridge)
            design = designs[chosen // len(penalties)]
            centred = design - np.average(design[seen], axis=0, weights=ridge.labels.weights)
            scores = centred[unseen] @ (centred[seen].T @ path[chosen].dual)
            if continuous:
                values.append(np.corrcoef(scores[:, 0], codes[unseen])[0, 1])
            elif scores.shape[1] == 2:
                values.append(roc_auc_score(codes[unseen], scores[:, 1]))
            else:
                values.append(balanced_accuracy_score(codes[unseen], scores.argmax(1)))
    return np.mean(values)


def cell(task, change):
    """Empty where the variant needs a modality, or several sites, that the set lacks."""
    cohort, variant = cohort_of(TASKS[task][0]), MIXER | change
    if len(cohort.edges) == 1:
        [modality] = cohort.edges
        views = tuple(view for view in variant["views"] if view in ONE_MODALITY_VIEWS[modality])
        is_default = views in (("structure",), ("function",))
        if "coupling" in change or not views or ("views" in change and is_default):
            return ""
        variant |= {"views": views, "coupling": "never"}
    if "pool_sites" in change and len(cohort.sites) == 1:
        return ""
    return f"{score(task, **variant):.3f}"


def run():
    rows = [
        {"Variant": name} | {task: cell(task, change) for task in TASKS} for name, change in VARIANTS.items()
    ]
    return {"Ablation of the mixer": pd.DataFrame(rows)}
