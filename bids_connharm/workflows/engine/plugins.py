"""Where the nodes run: here, within the CPUs and memory allowed, or through one of nipype's plugins."""

# These private parts of nipype's plugins are used, which is why pyproject.toml bounds nipype's version:
#   WorkerPool overrides _get_result, _prerun_check, _submit_job and _postrun_check, and reads _task_obj.
#   Slurm, in schedulers.py, overrides _submit_batchtask and _is_pending, and reads _sbatch_args.
#   Slurm and CheckedScheduler use _pending.

import gc
import getpass
import logging
import multiprocessing
import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import yaml
from nipype import Node
from nipype.pipeline import plugins
from nipype.pipeline.plugins.base import PluginBase, SGELikeBatchManagerBase

from bids_connharm.config import Settings
from bids_connharm.core.errors import InputError
from bids_connharm.core.imports import import_for_good
from bids_connharm.workflows.engine.resources import count_workers, gpu_problem, workers_gb
from bids_connharm.workflows.engine.schedulers import CheckedScheduler, Slurm

DEFAULT_MAX_JOBS = 1000  # In the queue at once.


class WorkerPool(plugins.MultiProcPlugin):
    """nipype's process pool, which on its own waits for ever for a worker that the system has killed.

    Nodes that fit on the GPU take turns there. nipype would run one for each GPU, though all use the first.
    """

    n_gpu_procs: int

    def __init__(self, plugin_args: dict[str, Any], n_workers: int | None = None) -> None:
        super().__init__({"n_gpu_procs": 1} | plugin_args | {"status_callback": _raise_pool_error})
        self.cpu_pool = self.gpu_pool = _spawn_pool(n_workers or self.processors)
        # nipype's callback fails on a killed worker, and this logger would print the traceback.
        logging.getLogger("concurrent.futures").addHandler(logging.NullHandler())

    def _prerun_check(self, graph: Any) -> None:
        if any(node.is_gpu_node() for node in graph) and not gpu_problem():
            # A worker keeps memory on the GPU after its node has ended, so few are let near it.
            self.gpu_pool = _spawn_pool(self.n_gpu_procs)
        else:
            self.n_gpu_procs = self.processors  # Any networks train on the CPU, side by side.
        super()._prerun_check(graph)
        gc.freeze()  # nipype collects garbage at every poll, which would take a third of a CPU.

    def _submit_job(self, node: Node, updatehash: bool = False) -> int:
        self.pool = self.gpu_pool if node.is_gpu_node() else self.cpu_pool
        return super()._submit_job(node, updatehash)

    def _postrun_check(self) -> None:
        self.cpu_pool.shutdown()
        self.gpu_pool.shutdown()

    def _get_result(self, taskid: int) -> Any:
        future = self._task_obj[taskid]
        return future.result() if future.done() else None  # It raises if the worker was killed.


def _spawn_pool(n_workers: int) -> ProcessPoolExecutor:
    """Workers are spawned, since a forked one hangs in torch once its parent has used it."""
    return ProcessPoolExecutor(n_workers, multiprocessing.get_context("spawn"), _start_worker)


def _raise_pool_error(node: Node, status: str) -> None:
    """Pass on the error that nipype is handling, before it is turned into the text of a traceback."""
    error = sys.exception()
    if status == "exception" and error:
        raise error


def _start_worker() -> None:
    logging.getLogger("nipype").handlers = [logging.NullHandler()]  # Its own prints every node.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    import_for_good("bids_connharm.workflows.group")


def _exit_with_parent() -> None:
    """A worker that outlived a killed command would write into the next run's files."""
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        _kill_with_programs(os.getpid())


def _kill_with_programs(pid: int | None) -> None:
    """End a worker and the programs that it has started, such as MRtrix3's."""
    with suppress(psutil.Error):
        worker = psutil.Process(pid)
        for process in [*worker.children(recursive=True), worker]:
            with suppress(psutil.Error):
                process.kill()


def stop_nodes(plugin: PluginBase) -> None:
    """End the nodes that are still running, which would otherwise write into the next run's files."""
    for worker in multiprocessing.active_children():
        _kill_with_programs(worker.pid)
    if isinstance(plugin, Slurm):
        plugin.cancel()


def make_plugin(settings: Settings, n_workers: int) -> PluginBase:
    """The plugin that the settings ask for. The default has ``n_workers`` processes, or runs here."""
    name, arguments = _read_plugin_file(settings.use_plugin) if settings.use_plugin else ("MultiProc", {})
    if name != "MultiProc":
        return _named_plugin(name, {"max_jobs": DEFAULT_MAX_JOBS} | arguments, settings)
    if n_workers == 1 and not arguments:
        return plugins.LinearPlugin()
    limits = {
        "n_procs": count_workers(settings) * settings.omp_nthreads,
        "memory_gb": workers_gb(settings),
        "raise_insufficient": False,
    }
    return WorkerPool(limits | arguments, None if arguments else n_workers)


def _named_plugin(name: str, arguments: dict[str, Any], settings: Settings) -> PluginBase:
    if "LOGNAME" not in os.environ:  # Some plugins name their jobs by it.
        os.environ["LOGNAME"] = getpass.getuser()
    if name.startswith("SLURM"):
        request = f"--cpus-per-task={settings.omp_nthreads}"
        if settings.mem_gb:
            request += f" --mem={round(settings.mem_gb * 1024)}"
        arguments["sbatch_args"] = f"{request} {arguments.get('sbatch_args', '')}"  # The last one given wins.
    plugin_class = getattr(plugins, f"{name}Plugin")
    if name == "SLURM":
        plugin_class = Slurm
    elif issubclass(plugin_class, SGELikeBatchManagerBase):
        plugin_class = type(plugin_class.__name__, (CheckedScheduler, plugin_class), {})
    return plugin_class(plugin_args=arguments)


def _read_plugin_file(path: Path) -> tuple[str, dict[str, Any]]:
    try:
        content = yaml.safe_load(path.read_bytes())
        getattr(plugins, f"{content['plugin']}Plugin")
        return content["plugin"], dict(content.get("plugin_args") or {})
    except (OSError, yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} does not name one of nipype's plugins ({error}). It should be YAML such as "
            "{plugin: SLURM, plugin_args: {sbatch_args: --time=60}}."
        ) from error
