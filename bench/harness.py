"""Time one workload: jaxecon and each peer, on the same data, checking that the answers agree."""

import gc
import importlib.util
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import psutil

from jaxecon.runtime.platform import cores

CASES = {}


class Python(NamedTuple):
    """A peer in this process. `split` work is timed on one core and divided by the number of cores."""

    package: str
    call: Callable
    split: bool = False
    units: float = 1

    def run(self):
        if importlib.util.find_spec(self.package) is None:
            return None
        from threadpoolctl import threadpool_limits

        with threadpool_limits(1 if self.split else None):
            return best_time(self.call)


class R(NamedTuple):
    """A peer in R. `data` become its matrices and vectors."""

    package: str
    call: str
    data: dict
    split: bool = False
    units: int = 1
    setup: str = ""  # is not timed

    def run(self):
        if shutil.which("Rscript") is None:
            return None
        with tempfile.TemporaryDirectory() as folder:
            lines = [f"if (!suppressMessages(require({self.package}))) quit(status = 3)"]
            for name, values in self.data.items():
                values = np.asarray(values, float)
                values.T.tofile(Path(folder) / name)
                read = f'readBin("{name}", "double", {values.size})'
                lines.append(f"{name} <- " + (f"matrix({read}, {len(values)})" if values.ndim == 2 else read))
            lines += [self.setup, f"run <- function() {{ {self.call} }}", _R_TIMER]
            (Path(folder) / "peer.R").write_text("\n".join(lines))
            done = subprocess.run(["Rscript", "peer.R"], cwd=folder, capture_output=True, text=True)
        if done.returncode == 3:
            return None
        if done.returncode:
            raise RuntimeError(done.stderr)
        seconds, *answer = map(float, done.stdout.splitlines()[-1].replace("NA", "nan").split())
        return seconds, np.array(answer)


_R_TIMER = """
times <- c()
while (length(times) < 2 && sum(times) < 2 || sum(times) < 0.5) {
  began <- Sys.time(); answer <- run(); times <- c(times, as.numeric(Sys.time() - began, units = "secs"))
}
cat("\\n", min(times), format(unname(c(answer)), digits = 15))
"""


class Workload(NamedTuple):
    """Each call returns numbers that must agree to `rtol` of the largest. `units` is the replications in a call."""

    ours: Callable
    peers: dict
    rtol: float = 1e-5
    units: int = 1
    design_bytes: int = 0
    once: bool = False  # it takes too long to repeat


def case(name, floor=1.0, goal=None):
    """Register a function that builds a workload."""

    def register(build):
        CASES[name] = (build, floor, goal)
        return build

    return register


def timed(call):
    began = time.perf_counter()
    answer = np.ravel(np.asarray(call(), float))
    return time.perf_counter() - began, answer


def best_time(call):
    """Return the best of one call, which may pay for imports, and half a second more of calling."""
    runs = [timed(call)]
    while sum(run[0] for run in runs[1:]) < 0.5:
        runs.append(timed(call))
    return min(run[0] for run in runs), runs[0][1]


def peak_bytes(call):
    """Return how far one call raises the process's resident memory."""
    gc.collect()
    jax.device_put(0.0).block_until_ready()  # JAX lets go of earlier calls' buffers at its next call
    process, done = psutil.Process(), threading.Event()
    levels = [process.memory_info().rss]

    def watch():
        while not done.wait(0.002):
            levels.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        call()
    finally:
        done.set()
        watcher.join()
    return max(levels) - levels[0]


def measure(name):
    """Return one case's figures. Times are for one unit of work."""
    build, floor, goal = CASES[name]
    work = build()
    first, answer = timed(work.ours)
    peak, (warm, answer) = (0, (first, answer)) if work.once else (peak_bytes(work.ours), best_time(work.ours))
    peers, notes = {}, []
    for label, peer in work.peers.items():
        if (result := peer.run()) is None:
            notes.append(f"{label} is not installed")
            continue
        peers[label] = result[0] / peer.units / (cores() if peer.split else 1)
        count = min(len(answer), len(result[1]))
        gap = np.abs(result[1][:count] - answer[:count]).max() / np.abs(answer[:count]).max() if count else 0
        if not gap <= work.rtol:
            notes.append(f"{label} DISAGREES by {gap:.1e}")
    memory = f"{peak / 2**20:.0f} MB" + (f" ({peak / work.design_bytes:.1f}x)" if work.design_bytes else "")
    return {
        "name": name,
        "first": first,
        "warm": warm / work.units,
        "memory": memory,
        "peers": peers,
        "floor": floor,
        "goal": goal,
        "notes": notes,
    }
