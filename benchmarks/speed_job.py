"""The whole SC job on simulated edge lists, beside a script of pybids, pandas, neuroCombat and bctpy."""

import contextlib
import io
import tempfile
import time
from pathlib import Path

import bct
import numpy as np
import pandas as pd
from bids import BIDSLayout
from neuroCombat import neuroCombat

from benchmarks._command import time_command
from benchmarks._harness import best_time
from bids_connharm.core.edges import to_edges, to_matrices
from bids_connharm.simulation.derivatives import write_study
from bids_connharm.simulation.study import simulate_study

N_REGIONS = 274


@contextlib.contextmanager
def sc_study(n_scans):
    people = dict.fromkeys("ABCD", n_scans // 4)
    with tempfile.TemporaryDirectory() as folder:
        cohort = simulate_study(people, N_REGIONS, tasks=()).cohort
        write_study(cohort.with_columns(diagnosis=None), Path(folder))
        del cohort
        yield Path(folder)


def peer_script(study):
    """Seconds to find, read, harmonize and write; and for one matrix's graph metrics. It makes no report."""
    start = time.perf_counter()
    layout = BIDSLayout(study / "derivatives/cmp-v3.2.0", validate=False, is_derivative=True)
    files = layout.get(suffix="connectivity", extension=".tsv")
    people = pd.read_csv(study / "participants.tsv", sep="\t", index_col="participant_id")
    people = people.loc[[f"sub-{file.entities['subject']}" for file in files], ["site", "age", "sex"]]
    matrices = np.zeros((len(files), N_REGIONS, N_REGIONS))
    for matrix, file in zip(matrices, files, strict=True):
        table = pd.read_csv(file.path, sep="\t")
        matrix[table.source - 1, table.target - 1] = table.number_of_fibers
    edges = to_edges(matrices)
    varying = edges.std(0) > 0
    with contextlib.redirect_stdout(io.StringIO()):
        fit = neuroCombat(edges[:, varying].T, people, "site", ["sex"], ["age"])
    edges[:, varying] = fit["data"].T.clip(0).round()
    with tempfile.TemporaryDirectory() as output:
        for number, row in enumerate(edges):
            pd.DataFrame(to_matrices(row).astype(int)).to_csv(f"{output}/{number}.tsv", sep="\t")
    seconds = time.perf_counter() - start

    # Of the median density, since the time grows steeply with it.
    weights = matrices[np.argsort((matrices > 0).sum((1, 2)))[len(matrices) // 2]]
    weights = weights + weights.T

    def metrics():
        bct.efficiency_wei(weights, "original")
        bct.distance_wei(bct.invert(weights))
        bct.betweenness_wei(bct.invert(weights))
        bct.clustering_coef_wu(weights)
        bct.participation_coef(weights, bct.community_louvain(weights, seed=0)[0])

    return seconds, best_time(metrics, 1)


def run():
    with sc_study(1000) as study:
        seconds, memory, _ = time_command(study, "--nprocs", "1")
        rest, graph = peer_script(study)
    peer = rest + 2 * 1000 * graph
    row = {
        "ours, s": seconds,
        "ours, GB": memory,
        "peer without graph metrics, s": rest,
        "bctpy on one graph, s": graph,
        "peer extrapolated to 2,000 graphs, s": peer,
        "times faster": peer / seconds,
    }
    return {"Whole SC job, 1,000 scans of 274 regions, one process (simulated)": pd.DataFrame([row])}
