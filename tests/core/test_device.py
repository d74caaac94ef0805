"""The choice of device, with stand-ins for torch's CUDA functions, and the settings that last for a fit."""

import warnings

import pytest
import torch

from bids_connharm.core import device
from bids_connharm.core.device import deterministic, resolve_device, seeded
from bids_connharm.core.device_record import recording_devices
from bids_connharm.core.errors import InputError
from bids_connharm.diagnosis import make_classifier
from bids_connharm.simulation.study import simulate_study

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


@pytest.fixture
def gpu(monkeypatch):
    """Make torch find a GPU on which a kernel runs. A test replaces what should go wrong."""
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla V100")
    monkeypatch.setattr(device, "_try_kernel", lambda: None)
    for name in ("cuda_problem", "_say_cpu_is_used"):
        monkeypatch.setattr(device, name, device.cache(getattr(device, name).__wrapped__))
    return monkeypatch


def old_driver():
    warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old.", stacklevel=1)
    return False


def old_card():
    raise RuntimeError("CUDA error: no kernel image is available\nFor debugging, pass a variable.")


PROBLEMS = {
    "is built without CUDA": (torch.backends.cuda, "is_built", lambda: False),
    "sees no GPU": (torch.cuda, "is_available", lambda: False),
    "driver on your system is too old": (torch.cuda, "is_available", old_driver),
    "no kernel image is available": (device, "_try_kernel", old_card),
}


@pytest.mark.parametrize("name", ["auto", "cuda"])
def test_a_gpu_that_works_is_used_and_recorded(gpu, name):
    with recording_devices() as used:
        assert resolve_device(name, "gcn") == CUDA
    assert used == {("gcn", "cuda (Tesla V100)")}


@pytest.mark.parametrize("reason", PROBLEMS)
def test_auto_falls_back_and_says_why_once(gpu, reason, caplog):
    gpu.setattr(*PROBLEMS[reason])
    gpu.setattr(device.logger, "handlers", [caplog.handler])
    gpu.setattr(device.logger, "propagate", False)
    with recording_devices() as used:
        assert resolve_device("auto", "gcn") == resolve_device("auto", "gcn") == CPU

    ((_, description),) = used
    assert description.startswith("cpu (")
    assert description.endswith(f"{reason})")
    assert caplog.text.count(reason) == 1


@pytest.mark.parametrize("reason", PROBLEMS)
def test_cuda_is_refused_with_the_reason_and_the_remedy(gpu, reason):
    gpu.setattr(*PROBLEMS[reason])
    with pytest.raises(InputError, match=f"{reason}. Use --device cpu.*cu126"):
        resolve_device("cuda", "gcn")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_gpu_that_is_only_said_to_be_available_is_not_chosen(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert "cannot use the GPU" in device.cuda_problem.__wrapped__()


def test_the_default_mixer_leaves_the_gpu_alone(gpu):
    gpu.setattr(device, "cuda_problem", None)
    with recording_devices() as used:
        make_classifier("mixer").fit(simulate_study({"A": 20}, n_regions=8).cohort)
    assert {description for _, description in used} <= {"cpu"}


def settings():
    return (
        torch.get_deterministic_debug_mode(),
        torch.backends.cudnn.benchmark,
        torch.backends.python_native.triton.enabled,
    )


def test_deterministic_algorithms_are_required_on_a_gpu_and_only_for_the_time():
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        with deterministic(CPU):
            assert settings() == (0, True, True)
        with deterministic(CUDA):
            assert settings() == (2, False, False)
        with pytest.raises(KeyboardInterrupt), deterministic(CUDA):
            raise KeyboardInterrupt
        assert settings() == (0, True, True)


def test_a_seed_for_the_cpu_changes_none_of_the_callers_generators(monkeypatch):
    for name in ("manual_seed", "manual_seed_all"):
        monkeypatch.setattr(torch.cuda, name, None)
    before, draws = torch.get_rng_state(), []
    for _ in range(2):
        with seeded(CPU, 7):
            draws.append(torch.rand(3))
    assert torch.equal(*draws)
    assert torch.equal(torch.get_rng_state(), before)
