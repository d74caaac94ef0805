"""How long a user waits on two cores: for the help, the demo, and whole runs on real studies."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks._command import time_command
from benchmarks._harness import best_time, reference_tool

RUNS = [("neurodata_retest", []), ("neurodata_retest", ["--sc-harmonizer", "gae"]), ("abide1_ho", [])]


def command(*arguments):
    subprocess.run([sys.executable, "-m", "bids_connharm", *arguments], check=True, capture_output=True)


def run():
    rows = [("--help", best_time(lambda: command("--help")))]
    with tempfile.TemporaryDirectory() as folder:
        rows.append(("demo", best_time(lambda: command("demo", f"{folder}/demo", "--nprocs", "2"), 1)))
        for name, options in RUNS:
            study = Path(folder, name)
            if not study.exists():
                reference_tool("make_study").write(reference_tool("study").load(name), study)
            rows.append((" ".join([name, *options]), *time_command(study, "--nprocs", "2", *options)))
    return {"The command on two cores": pd.DataFrame(rows, columns=["run", "seconds", "GB", "output, MB"])}
