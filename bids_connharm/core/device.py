"""Where the networks run, and how they give the same numbers there each time."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch

from bids_connharm.core.device_record import record_device
from bids_connharm.core.errors import InputError
from bids_connharm.core.options import DEVICES, NO_CUDA

logger = logging.getLogger(__name__)


def resolve_device(name: str, method: str) -> torch.device:
    """The device for a method, which is recorded. ``auto`` is CUDA if a kernel runs there, or the CPU."""
    if name not in DEVICES:
        raise InputError(f"There is no device {name!r}. Choose from {', '.join(DEVICES)}.")
    if name == "cpu":
        record_device(method, "cpu")
        return torch.device("cpu")
    problem = cuda_problem()
    if not problem:
        record_device(method, f"cuda ({torch.cuda.get_device_name()})")
        return torch.device("cuda")
    if name == "cuda":
        raise InputError(NO_CUDA.format(problem))
    record_device(method, f"cpu ({problem})")
    _say_cpu_is_used(problem)
    return torch.device("cpu")


@cache
def cuda_problem() -> str | None:
    """Why this process cannot compute on a GPU, or None if it can."""
    build = f"torch {torch.__version__}"
    if not torch.backends.cuda.is_built():
        return f"{build} is built without CUDA"
    errors = []
    # torch tells of a driver or a card that is too old for it by a warning.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            if torch.cuda.is_available():
                _try_kernel()
                return None
        except Exception as error:  # Errors of CUDA's start-up have no common class.
            errors.append(str(error))
    causes = [*(str(warning.message) for warning in caught), *errors]
    if not causes:
        return f"{build} sees no GPU"
    first_lines = (cause.strip().partition("\n")[0].rstrip(".") for cause in causes)
    return f"{build} cannot use the GPU: {'; '.join(first_lines)}"


def _try_kernel() -> None:
    """torch calls a GPU available even if it has no code for that card, or the card is taken."""
    ones = torch.ones(2, 2, device="cuda")
    (ones @ ones).sum().item()


@cache
def _say_cpu_is_used(problem: str) -> None:
    level = logging.WARNING if torch.cuda.device_count() else logging.INFO
    logger.log(level, "Networks run on the CPU, since %s.", problem)


@contextmanager
def deterministic(device: torch.device) -> Iterator[None]:
    """On a GPU, allow only algorithms that repeat their numbers, and restore the caller's settings after.

    By default, sums into shared cells, as in graph layers and the gradient of ``gather``, are taken in any
    order. cuBLAS needs no setting, since torch gives it a workspace for each stream.
    """
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
            torch.set_deterministic_debug_mode("error")
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True))
            # Newer releases of torch hand some products to Triton, which needs a C compiler.
            overrides = getattr(torch.backends, "python_native", None)
            if overrides:
                stack.enter_context(overrides.triton.disabled())
        yield


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the random numbers of the CPU and of this device, and restore the caller's after."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        set_seed(device, seed)
        yield


def set_seed(device: torch.device, seed: int) -> None:
    """``torch.manual_seed`` would also seed the GPUs that are not in use."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def mixed_precision(device: torch.device) -> torch.autocast:
    """A context for bfloat16 products, where the hardware has instructions for them."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = any(torch.cpu.get_capabilities().get(feature) for feature in ("avx512_bf16", "amx_bf16"))
    return torch.autocast(device.type, torch.bfloat16, enabled=native)
