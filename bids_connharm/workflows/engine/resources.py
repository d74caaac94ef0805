"""The CPUs, memory and GPU that a run may use."""

import os
from functools import cache
from pathlib import Path

import joblib
import psutil
from joblib.externals.loky import ProcessPoolExecutor

from bids_connharm.config import Settings

# Where cgroups versions 2 and 1 give a container's or a job's limit, in bytes.
CGROUP_MEMORY_FILES = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
DEFAULT_MEMORY_SHARE = 0.9  # Of the available memory, as in nipype.
COMMAND_GB = 0.4  # What the process that starts the workers needs.


def available_cpus() -> int:
    """The CPUs of this machine, container or cluster job."""
    n_cpus = joblib.cpu_count()
    return min(n_cpus, int(os.environ.get("SLURM_CPUS_ON_NODE", n_cpus)))


def available_memory_gb() -> float:
    """The memory of this machine, container or cluster job."""
    cgroup_limits = [file.read_text().strip() for file in CGROUP_MEMORY_FILES if file.exists()]
    slurm_mb = int(os.environ.get("SLURM_MEM_PER_NODE", 0))
    slurm_mb = slurm_mb or int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * available_cpus()
    sizes = [psutil.virtual_memory().total, slurm_mb * 2**20, *map(int, filter(str.isdigit, cgroup_limits))]
    return min(filter(None, sizes)) / 2**30


@cache
def gpu_problem() -> str | None:
    """Why this machine's GPU cannot be used, or None if it can.

    Another process tries it, since one that has used a GPU holds on to it until it ends.
    """
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(_cuda_problem).result()


def _cuda_problem() -> str | None:
    from bids_connharm.core.device import cuda_problem  # torch is slow to import

    return cuda_problem()


def workers_gb(settings: Settings) -> float:
    """The memory that the workers of a local run may take together."""
    return (settings.mem_gb or DEFAULT_MEMORY_SHARE * available_memory_gb()) - COMMAND_GB


def count_workers(settings: Settings) -> int:
    """How many nodes may run at once."""
    return max(1, (settings.nprocs or available_cpus()) // settings.omp_nthreads)
