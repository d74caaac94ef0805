"""Timing the command as a user runs it: in a new process, with an empty output folder."""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil


def time_command(study, *options):
    """Seconds, the peak resident memory in GB of all its processes together, and the output's MB on disk."""
    with tempfile.TemporaryDirectory() as output, tempfile.TemporaryFile() as log:
        command = [sys.executable, "-m", "bids_connharm", study, output, "participant", *options]
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(command, stderr=log)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                processes = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in processes))
            time.sleep(0.1)
        if process.returncode:
            log.seek(0)
            raise subprocess.SubprocessError(log.read().decode())
        seconds = time.perf_counter() - start
        n_bytes = sum(512 * path.stat().st_blocks for path in Path(output).rglob("*"))
        return seconds, peak / 2**30, n_bytes / 2**20
