"""A quicker start for the command and its workers."""

import gc
from importlib import import_module
from types import ModuleType


def import_for_good(name: str) -> ModuleType:
    """Import a module, and hide all objects made so far from the garbage collector.

    It would search the libraries' objects again and again, for a third of the time that the imports take.
    """
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()
