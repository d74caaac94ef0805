"""What the interfaces share: caching by content, a limit on threads, and reporting to the command."""

from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import xxhash
from nipype.interfaces.base import (
    BaseInterfaceInputSpec,
    Directory,
    File,
    InputMultiObject,
    SimpleInterface,
    Str,
    TraitedSpec,
    traits,
)
from threadpoolctl import threadpool_limits

from bids_connharm.core.device_record import recording_devices
from bids_connharm.model import DESCRIPTION, model_folder
from bids_connharm.workflows.archive import archive_digest
from bids_connharm.workflows.engine.events import recording
from bids_connharm.workflows.mapping import releasing_pages
from bids_connharm.workflows.plan.base import Plan
from bids_connharm.workflows.plan.estimators import may_use_gpu
from bids_connharm.workflows.steps.version import code_version

Outputs = dict[str, Any]


def archive_input(desc: str, mandatory: bool = True) -> File:
    """The trait of a file that another node wrote."""
    return File(exists=True, resolve=True, mandatory=mandatory, digest=archive_digest, desc=desc)


def archives_input(desc: str, mandatory: bool = True) -> InputMultiObject:
    """The trait of one or more such files."""
    return InputMultiObject(
        File(exists=True, resolve=True), mandatory=mandatory, digest=_archives_digest, desc=desc
    )


def model_input(desc: str, mandatory: bool = True) -> Directory:
    """The trait of a model's folder."""
    return Directory(exists=True, resolve=True, mandatory=mandatory, digest=_model_digest, desc=desc)


def specs_input(desc: str) -> traits.List:
    """The trait of estimators, each given by its name and parameters."""
    return traits.List(traits.Dict(Str), mandatory=True, desc=desc)


def plan_input(desc: str) -> traits.Instance:
    """The trait of a run's plan. The nodes that take it always run, so it is not hashed."""
    return traits.Instance(Plan, mandatory=True, nohash=True, desc=desc)


def _archives_digest(paths: list[str]) -> str:
    return " ".join(map(archive_digest, paths))


def _model_digest(folder: str) -> str:
    # The description holds a checksum of the arrays.
    return xxhash.xxh3_128_hexdigest((model_folder(folder) / DESCRIPTION).read_bytes())


class StepInputSpec(BaseInterfaceInputSpec):
    num_threads = traits.Int(desc="Most threads to use; it can change the last digits of results")
    event_file = File(nohash=True, desc="File that takes the log, progress and any error; set by the command")

    def get_hashval(self, hash_method: str | None = None) -> tuple[list[tuple[str, str]], str]:
        """Hash the package's code and the content of the inputs, whatever nipype's ``hash_method``.

        nipype's own methods see neither the code nor the content of a folder. They also either trust a file's
        date, or read all of a large cohort for every node. Here a trait's ``digest`` stands for its value.
        """
        hashed = [("code", code_version())]
        for name, value in sorted(self.get_traitsfree().items()):
            trait = self.trait(name)
            if not trait.nohash:
                hashed.append((name, (trait.digest or repr)(value)))
        return hashed, xxhash.xxh3_128_hexdigest(repr(hashed).encode())


class TrainingInputSpec(StepInputSpec):
    checkpoint_dir = Directory(nohash=True, desc="Folder from which an interrupted network resumes training")

    @property
    def use_gpu(self) -> bool:
        """nipype limits how many such nodes run at once."""
        specs = [spec for name in ("harmonizers", "classifiers") for spec in getattr(self, name, None) or ()]
        return any(map(may_use_gpu, specs))


class DeviceOutputSpec(TraitedSpec):
    devices = traits.List(traits.Tuple(Str, Str), desc="Each method that chose a device, and that device")


class Step(SimpleInterface):
    """The base of the interfaces. A subclass has its two specs, and ``_run_step``.

    One that reads a study or writes to the output folder sets ``_always_run``, since nipype cannot see
    whether those have changed. One that copies everyone's matrices, or quickly makes large tables, clears
    ``stays_cached``: the command removes its folder once the run has finished.
    """

    stays_cached = True

    def run(self, *arguments: Any, **options: Any) -> Any:
        result = super().run(*arguments, **options)
        # Every node downstream loads this result, and the plan of a large study is slow to load.
        result.inputs.pop("plan", None)
        return result

    def _run_step(self, inputs: SimpleNamespace, folder: Path) -> Outputs:
        """Write to the node's ``folder``, and return the outputs by name. An undefined input is None."""
        raise NotImplementedError

    def _run_interface(self, runtime: Any) -> Any:
        values = dict.fromkeys(self.inputs.copyable_trait_names()) | self.inputs.get_traitsfree()
        inputs = SimpleNamespace(**values)
        events = recording(Path(inputs.event_file)) if inputs.event_file else nullcontext()
        with events, recording_devices() as devices, threadpool_limits(inputs.num_threads), releasing_pages():
            self._results |= self._run_step(inputs, Path(runtime.cwd))
        if issubclass(self.output_spec, DeviceOutputSpec):
            self._results["devices"] = sorted(devices)
        return runtime
