"""Which nodes may use a GPU, how many at once, and the record of where each method ran."""

import json
import os
import time
from pathlib import Path

import pytest
import torch
from nipype import Node, Workflow
from nipype.interfaces.base import BaseInterfaceInputSpec, SimpleInterface, TraitedSpec, traits
from nipype.pipeline.plugins.base import PluginBase

from bids_connharm.config import Selection, Settings
from bids_connharm.core.errors import InputError
from bids_connharm.workflows import init_group_wf, make_plan
from bids_connharm.workflows.engine import plugins
from bids_connharm.workflows.engine.run import NIPYPE_OPTIONS

needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


def gpu_nodes(finished, tmp_path, **options):
    """The nodes that declare a GPU, as a plugin sees them."""
    (tmp_path / "slurm.yml").write_text("plugin: SLURM")
    settings = Settings(
        finished.study, tmp_path / "out", "group", nprocs=1, use_plugin=tmp_path / "slurm.yml", **options
    )
    names = set()

    class Inspect(PluginBase):
        def run(self, graph, **options):
            names.update(node.name for node in graph if node.is_gpu_node())

    workflow = init_group_wf(make_plan(settings))
    workflow.base_dir = str(tmp_path)
    workflow.config["execution"] = NIPYPE_OPTIONS
    workflow.run(Inspect())
    return names


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, set()),
        ({"classifier": ["gcn"], "sc_harmonizer": "gae", "device": "cpu"}, set()),
        ({"classifier": ["mixer", "gcn"]}, {"cross_validate_0"}),
        ({"device": "cuda"}, {"cross_validate_0", "fit_classifier"}),
        ({"sc_harmonizer": "gae", "export": ["npz"]}, {"fit", "evaluate_sc", "cross_validate_0"}),
        ({"sc_harmonizer": "gae", "export": ["folds"]}, {"fit", "evaluate_sc", "cross_validate_0", "export"}),
    ],
)
def test_only_nodes_that_would_fit_on_a_gpu_declare_one(finished, tmp_path, options, expected):
    assert gpu_nodes(finished, tmp_path, **options) == expected


@needs_no_gpu
def test_cuda_is_refused_at_the_start_unless_the_run_only_assembles(finished, tmp_path):
    with pytest.raises(InputError, match=r"CUDA was asked for, but torch .* Use --device cpu"):
        make_plan(Settings(finished.study, tmp_path, "group", device="cuda"))
    one_person = Selection(participant_label=("001",))
    assert make_plan(Settings(finished.study, tmp_path, "participant", one_person, device="cuda")).sources


@needs_no_gpu
def test_the_devices_that_were_used_are_recorded_by_cached_nodes_too(finished, run, tmp_path):
    options = ["--sc-harmonizer", "fae", "--epochs", "1", "--fc-measure", "none", "--target", "none"]
    for _ in range(2):
        assert run(finished.study, tmp_path, "group", *options)[0] == 0
        (description,) = json.loads((tmp_path / "group/run.json").read_text())["devices"]["fae"]
        assert description.startswith(f"cpu (torch {torch.__version__} ")


class WaitInputSpec(BaseInterfaceInputSpec):
    use_gpu = traits.Bool(True, usedefault=True)
    folder = traits.Directory()
    seconds = traits.Float()


class WaitOutputSpec(TraitedSpec):
    pid = traits.Int()


class Wait(SimpleInterface):
    """Waits some seconds for another such node to run at the same time."""

    input_spec, output_spec = WaitInputSpec, WaitOutputSpec

    def _run_interface(self, runtime):
        mark, end = Path(self.inputs.folder, str(os.getpid())), time.monotonic() + self.inputs.seconds
        mark.touch()
        while len(list(mark.parent.iterdir())) == 1 and time.monotonic() < end:
            time.sleep(0.05)
        self._results = {"pid": os.getpid()}
        return runtime


@pytest.mark.parametrize(("problem", "n_workers", "seconds"), [(None, 1, 1), ("torch sees no GPU", 2, 60)])
def test_networks_take_turns_in_one_worker_only_if_a_gpu_works(
    tmp_path, monkeypatch, problem, n_workers, seconds
):
    monkeypatch.setattr(plugins, "gpu_problem", lambda: problem)
    (tmp_path / "marks").mkdir()
    workflow = Workflow("networks", base_dir=str(tmp_path))
    workflow.config["execution"] = NIPYPE_OPTIONS
    workflow.add_nodes(
        [Node(Wait(folder=tmp_path / "marks", seconds=seconds), f"train_{n}") for n in range(2)]
    )
    graph = workflow.run(plugins.WorkerPool({"n_procs": 2}))

    assert len({node.result.outputs.pid for node in graph}) == n_workers
