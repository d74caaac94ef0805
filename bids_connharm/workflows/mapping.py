"""Map files into memory, without letting a large one fill it.

A mapped page stays in a process once it has been read, so a node would come to hold the whole cohort, and
schedulers count it again for each worker. Large files are therefore mapped read-only, and their pages are
handed back while a node runs. A page that is needed again comes from the system's file cache.
"""

import contextlib
import mmap
import threading
from typing import IO
from weakref import WeakSet

from bids_connharm.workflows.engine.background import repeating

LARGE_FILE_BYTES = 2**27  # 128 MB
RELEASE_SECONDS = 0.05

_large_maps: WeakSet[mmap.mmap] = WeakSet()
_lock = threading.Lock()


def map_file(file: IO[bytes]) -> mmap.mmap:
    """The whole file. A large map is read-only; changing a small one does not change the file."""
    if file.seek(0, 2) < LARGE_FILE_BYTES:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with _lock:
        _large_maps.add(mapped)
    return mapped


def release_pages() -> None:
    with _lock:
        for mapped in _large_maps:
            mapped.madvise(mmap.MADV_DONTNEED)


def releasing_pages() -> contextlib.AbstractContextManager[None]:
    """Hand back the pages of large maps at short intervals."""
    return repeating(release_pages, RELEASE_SECONDS)
