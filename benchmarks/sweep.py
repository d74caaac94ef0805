"""Each feature's time through Python, and the whole command's, on simulated studies of three sizes."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks._command import time_command
from bids_connharm import (
    Cohort,
    evaluate_harmonization,
    graph_metrics,
    infer,
    load_cohort,
    make_classifier,
    make_harmonizer,
)
from bids_connharm.diagnosis import CLASSIFIERS
from bids_connharm.graph.functional import fc_graph_metrics
from bids_connharm.qc import scan_qc
from bids_connharm.simulation.derivatives import write_study
from bids_connharm.simulation.study import simulate_study
from bids_connharm.workflows.steps.export import export_cohort

# (n_scans, n_regions)
SIZES = [(24, 60), (1500, 60), (24, 600)]
HARMONIZERS = {
    "sc": ["bayes-sc", "linear", "combat", "covbat", "gamma", "quantile", "gae", "cae", "fae"],
    "fc": ["bayes-fc", "combat"],
}
N_EPOCHS = 2  # for every network, whose time is in proportion to them
N_VOLUMES = 100


def features(study):
    cohort = load_cohort(study)
    yield "load_cohort", lambda: load_cohort(study)
    series = list(np.random.default_rng(0).normal(size=(len(cohort), N_VOLUMES, len(cohort.atlas))))
    yield "FC from time series", lambda: Cohort.from_arrays(cohort.scans, cohort.regions, timeseries=series)
    yield "scan QC and duplicates", lambda: scan_qc(cohort)
    for modality, methods in HARMONIZERS.items():
        name, default = modality.upper(), make_harmonizer(modality)
        for method in methods:
            harmonizer = brief(make_harmonizer(modality, method, covariates=["age", "sex"]))
            yield f"{method} on {name}", lambda one=harmonizer: one.fit_transform(cohort)
        yield f"held-out scores of {name}", lambda one=default: evaluate_harmonization(cohort, {"ours": one})
        yield f"edge tests on {name}", lambda one=modality: infer(cohort, "diagnosis", modality=one).networks
    yield "graph metrics of SC", lambda: graph_metrics(cohort.sc)
    yield "graph metrics of FC", lambda: fc_graph_metrics(cohort.edges["fc"])
    yield "export as npz and mat", lambda: export_cohort(cohort, [], ["npz", "mat"], {}, Path(study))
    timed = Cohort(cohort.scans, cohort.atlas, cohort.edges, timeseries=tuple(series))
    for name in CLASSIFIERS:
        yield name, lambda name=name: brief(make_classifier(name)).fit(timed).predict_proba(timed)


def brief(estimator):
    return estimator.set_params(epochs=N_EPOCHS) if "epochs" in estimator.get_params() else estimator


def measure(n_scans, n_regions, command=True):
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        people = dict.fromkeys("ABC", n_scans // 3)
        write_study(simulate_study(people, n_regions, seed=17).cohort, Path(folder))
        for name, work in features(folder):
            start = time.perf_counter()
            work()
            seconds[name] = time.perf_counter() - start
        if command:
            seconds["the command"], seconds["its memory, GB"], _ = time_command(folder, "--nprocs", "2")
    return seconds


def run():
    measure(24, 20, command=False)  # imports and compiles
    table = pd.DataFrame(
        {f"{n_scans} x {n_regions}": measure(n_scans, n_regions) for n_scans, n_regions in SIZES}
    )
    return {"Seconds, at scans x regions (simulated SC and FC)": table.reset_index(names="work")}
