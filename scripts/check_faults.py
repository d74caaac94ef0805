"""Kill runs, fill their disk, run many into one folder and limit their resources: no number may change.

Run it as root, which mounting a small disk needs, with the Python that has the package installed.
Name checks to run only those.
"""

import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from bids_connharm.simulation.derivatives import write_study
from bids_connharm.simulation.study import simulate_study


def start(out: Path, *options: str, level: str = "group", prefix: tuple[str, ...] = ()) -> psutil.Popen:
    command = [*prefix, sys.executable, "-m", "bids_connharm", "study", out, level, "--cv", "2", *options]
    return psutil.Popen(command, stderr=subprocess.PIPE, text=True)


def finish(process: psutil.Popen, status: int = 0) -> str:
    stderr = process.communicate()[1]
    assert process.returncode == status, stderr
    assert "Traceback" not in stderr, stderr
    return stderr


def files(out: Path) -> dict[Path, bytes]:
    names = (path.relative_to(out) for path in out.rglob("*") if path.is_file())
    return {name: (out / name).read_bytes() for name in names if name.parts[0] != ".connharm"}


def assert_intact(out: Path, finished: bool = False) -> None:
    """Each file equals the undisturbed run's, but for those that name the command and the date."""
    found, expected = files(out), files(Path("expected"))
    assert found.keys() == expected.keys() if finished else found.keys() <= expected.keys()
    for name, content in found.items():
        if name.suffix == ".html":
            assert content.rstrip().endswith(b"</html>"), name
        elif name.name == "run.json":
            claimed = json.loads(content)["status"] == "finished"
            assert found.keys() == expected.keys() if claimed else not finished
        elif finished or name.parent.name != "logs":
            assert content == expected[name], name


def check_kills() -> str:
    """Each trial kills a new run, once it has made a random share of its files."""
    moments, counts = random.Random(0), []
    n_files = sum(1 for _ in Path("expected").rglob("*"))
    for trial in range(10):
        out, options = Path(f"killed-{trial}"), ("--nprocs", str(1 + trial % 2))
        process, point = start(out, *options), n_files * (trial + moments.random()) / 11
        while sum(len(folders) + len(names) for _, folders, names in os.walk(out)) < point:
            assert process.poll() is None, finish(process)
            time.sleep(0.001)
        process.kill()
        finish(process, -9)  # This also waits for the workers, which hold the pipe open.
        assert_intact(out)
        counts.append(len(files(out)))
        finish(start(out, "--nprocs", "1"))
        assert_intact(out, finished=True)
    return f"killed with {counts} of {len(files(out))} files written"


def check_killed_reruns() -> str:
    """Each trial kills a rerun of a finished analysis, while it stages its files or as it switches."""
    for trial, sign in enumerate(["staged/sub-001", "staged/group/scans.tsv", "staged/logs", "switch.lock"]):
        ignored = shutil.ignore_patterns(".connharm")
        out = Path(shutil.copytree("expected", f"rerun-{trial}", ignore=ignored))
        process = start(out, "--nprocs", "1")
        while not (out / ".connharm" / sign).exists() and process.poll() is None:
            time.sleep(0.001)
        process.kill()
        process.communicate()
        if json.loads((out / "group/run.json").read_text())["status"] == "switching":
            finish(start(out, "--reports-only"))
        assert_intact(out, finished=True)
    return "killed at four points"


def check_full_disk() -> str:
    needed = sum(path.stat().st_blocks * 512 for path in Path("expected").rglob("*") if path.is_file())
    disk = Path("disk")
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", disk], check=True)
    try:
        for share in (0.1, 0.3, 0.6, 0.9, 2):
            subprocess.run(["mount", "-o", f"remount,size={int(share * needed)}", disk], check=True)
            stderr = finish(start(disk / "out", "--nprocs", "1"), 3 if share < 1 else 0)
            assert ("No space left" in stderr) == (share < 1), stderr
            assert_intact(disk / "out", finished=share > 1)
    finally:
        subprocess.run(["umount", disk], check=True)
    return "filled at four sizes, then finished"


def check_concurrent_runs() -> str:
    out, labels = Path("concurrent"), [f"{number:03}" for number in range(1, 21)]
    for process in [start(out, "--participant-label", label, level="participant") for label in labels]:
        finish(process)
    assert len(list(out.glob("sub-*.html"))) == len(labels)
    assert_intact(out)
    finish(start(out))
    assert_intact(out, finished=True)
    return "20 participant runs at once, then group"


def check_limits() -> str:
    cases = {  # The most steps at once, and the threads of each.
        "--nprocs 1": (1, 1),
        "--nprocs 3": (3, 1),
        "--nprocs 4 --omp-nthreads 2": (2, 2),
        "--nprocs 4 --mem 900M": (1, 1),
        "taskset -c 0": (1, 1),
        "env SLURM_CPUS_ON_NODE=1": (1, 1),
    }
    peaks = []
    for number, (case, (steps, threads)) in enumerate(cases.items()):
        out, words = Path(f"limited-{number}"), case.split()
        process = start(out, *words) if case.startswith("--") else start(out, prefix=tuple(words))
        max_steps = max_memory = 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                processes = [process, *process.children(recursive=True)]
                max_memory = max(max_memory, sum(member.memory_full_info().pss for member in processes))
                max_steps = max(max_steps, len(list(out.glob(".connharm/work/**/_0x*_unfinished.json"))))
                assert all(member.environ()["OMP_NUM_THREADS"] == str(threads) for member in processes[1:])
            time.sleep(0.2)
        finish(process)
        assert min(steps, 2) <= max_steps <= steps, f"{case}: {max_steps} steps at once"
        assert "--mem" not in case or max_memory <= 900 * 2**20, f"{case}: {max_memory} bytes"
        if threads == 1:
            assert_intact(out, finished=True)
        peaks.append(f"\n      {case}: {max_steps} at once, {max_memory / 2**20:.0f} MB")
    return "".join(peaks)


CHECKS = {
    "kills": check_kills,
    "reruns": check_killed_reruns,
    "disk": check_full_disk,
    "concurrent": check_concurrent_runs,
    "limits": check_limits,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_study(simulate_study({"A": 12, "B": 12}, n_regions=12, density=0.6).cohort, Path("study"))
        finish(start(Path("expected"), "--nprocs", "1"))
        for name in sys.argv[1:] or CHECKS:
            print(f"PASS  {name}: {CHECKS[name]()}", flush=True)
