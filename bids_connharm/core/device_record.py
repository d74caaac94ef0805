"""A record of the devices that methods have computed on. It can be kept without importing torch."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# A method's name, and a description of its device.
DeviceUse = tuple[str, str]

_record: ContextVar[set[DeviceUse]] = ContextVar("devices")


@contextmanager
def recording_devices() -> Iterator[set[DeviceUse]]:
    """Collect the devices that are used within the context."""
    token = _record.set(set())
    try:
        yield _record.get()
    finally:
        _record.reset(token)


def record_device(method: str, description: str) -> None:
    _record.get(set()).add((method, description))


def devices_by_method(uses: Iterable[DeviceUse]) -> dict[str, list[str]]:
    """A method has several where the jobs of a cluster ran on different machines."""
    devices: dict[str, list[str]] = {}
    for method, description in sorted(uses):
        devices.setdefault(method, []).append(description)
    return devices
