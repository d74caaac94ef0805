"""The command under a scheduler, and where little can be written."""

import os
import shutil
import subprocess
import sys

import pytest

from bids_connharm.cli import caches
from bids_connharm.cli.main import THREAD_VARIABLES
from tests.cli.outputs import numbers

PERSON = ["participant", "--participant-label", "001"]


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Stand-ins for SLURM's commands. Pass what sbatch does to get the options that use them."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    for variable in THREAD_VARIABLES:  # To restore what the command sets.
        monkeypatch.setenv(variable, "1")
    clock = iter(range(0, 10**6, 20))
    monkeypatch.setattr("nipype.pipeline.plugins.base.time", lambda: next(clock))
    monkeypatch.setattr("nipype.pipeline.plugins.base.sleep", lambda seconds: None)

    def slurm(sbatch):
        for name, script in {"sbatch": sbatch, "squeue": "true", "scancel": "true"}.items():
            (folder / name).write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/{name}.log\n{script}\n')
            (folder / name).chmod(0o755)
        (tmp_path / "slurm.yml").write_text("plugin: SLURM")
        return ["--use-plugin", tmp_path / "slurm.yml"]

    return slurm


def test_a_lost_job_is_not_covered_by_an_earlier_runs_result(finished, run, slurm, tmp_path):
    assert run(finished.study, tmp_path / "out", *PERSON)[0] == 0
    plugin = slurm("echo 7")
    limits = ["--nprocs", "2", "--omp-nthreads", "2", "--mem", "2G"]
    status, stderr = run(finished.study, tmp_path / "out", *PERSON, *plugin, *limits)

    assert status == 3
    assert "Job 7 (assemble_0) gave no result" in stderr
    assert "--cpus-per-task=2 --mem=2048" in (tmp_path / "sbatch.log").read_text()


def test_a_refused_job_gives_the_schedulers_reason(finished, out, run, slurm):
    status, stderr = run(finished.study, out, "group", *slurm("echo invalid partition >&2; exit 1"))

    assert status == 2
    assert "invalid partition" in stderr
    assert numbers(out) == numbers(finished.out)


def test_windows_is_pointed_to_the_container_before_nipype_is_imported(tmp_path):
    script = (
        "import sys; sys.modules.update(nipype=None, pwd=None, fcntl=None); "
        "from bids_connharm.cli.main import main; sys.platform = 'win32'; sys.exit(main())"
    )
    command = [sys.executable, "-c", script, "demo", tmp_path / "demo"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)

    assert (result.returncode, "Use its container" in result.stderr) == (2, True)
    assert not list(tmp_path.iterdir())


def test_a_read_only_cache_is_replaced_by_a_writable_copy(tmp_path, monkeypatch):
    (tmp_path / "numba/package").mkdir(parents=True)
    (tmp_path / "numba/package/kernel.nbc").write_text("compiled")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "numba"))
    monkeypatch.setenv("MPLCONFIGDIR", str(tmp_path / "matplotlib"))
    access = os.access  # Permissions would not stop root.
    monkeypatch.setattr(
        os, "access", lambda path, mode: access(path, mode) and (path, mode) != (tmp_path / "numba", os.W_OK)
    )
    caches.provide_caches()

    copy = tmp_path / os.environ["NUMBA_CACHE_DIR"]
    assert copy != tmp_path / "numba"
    assert (copy / "package/kernel.nbc").read_text() == "compiled"
    assert os.environ["MPLCONFIGDIR"] == str(tmp_path / "matplotlib")


@pytest.mark.parametrize("has_graphviz", [True, False])
def test_the_graph_is_written_and_is_drawn_if_it_can_be(finished, run, tmp_path, monkeypatch, has_graphviz):
    if not has_graphviz:
        monkeypatch.setenv("PATH", str(tmp_path))
    elif not shutil.which("dot"):
        pytest.skip("Graphviz is not installed")
    status, stderr = run(finished.study, tmp_path / "out", *PERSON, "--write-graph", "-w", tmp_path / "work")

    (source,) = tmp_path.glob("work/*/graph.dot")
    written = source.with_suffix(".svg") if has_graphviz else source
    assert (status, str(written) in stderr) == (0, True)
    assert "assemble_0" in written.read_text()
    assert source.with_suffix(".svg").exists() == has_graphviz
