"""The whole job's time, memory and output for 10,000 scans. It takes 40 minutes, and 30 GB of disk."""

import tempfile
from pathlib import Path

import pandas as pd

from benchmarks._command import time_command
from benchmarks.speed_job import sc_study
from bids_connharm.simulation.derivatives import write_study
from bids_connharm.simulation.study import simulate_study

N_SCANS = 10_000


def run():
    with sc_study(N_SCANS) as study:
        rows = [("SC, 274 regions", *time_command(study, "--nprocs", "2"))]
    with tempfile.TemporaryDirectory() as study:
        people = dict.fromkeys("ABCDEFGHIJ", N_SCANS // 10)
        write_study(simulate_study(people, 200).cohort.only("fc"), Path(study))
        rows.append(("FC, 200 regions, with a diagnosis", *time_command(study, "--nprocs", "2")))
    table = pd.DataFrame(rows, columns=["study", "seconds", "GB", "output, MB"])
    return {"The whole job on two cores, 10,000 scans (simulated)": table}
