"""Devices and processes."""

import socket
import time

import pytest
from support import close, output, python

STUDY = """
import os, jax, numpy as np
if "RANK" in os.environ:
    address = os.environ["ADDRESS"]
    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, 2, int(os.environ["RANK"]), **options)
import jaxecon as je
def experiment(key):
    z = je.random.normal(key, (20_000,))
    return {"mean": z.mean(), "positive": z[0] > 0}
draws = je.simulate(experiment, int(os.environ["REPS"]), checkpoint=os.environ.get("FOLDER")).draws
print(draws["mean"] @ np.arange(len(draws["mean"])), draws["positive"].sum())
"""


def digest(text):
    return [float(word) for word in text.splitlines()[-1].split()]


def kill_once_saved(processes, folder):
    try:
        deadline = time.monotonic() + 120
        while len(list(folder.glob("*.npz"))) < len(processes):
            assert time.monotonic() < deadline and all(process.poll() is None for process in processes)
            time.sleep(0.05)
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def two_processes(**environment):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    return [python(STUDY, RANK=str(rank), ADDRESS=address, **environment) for rank in range(2)]


@pytest.mark.slow
def test_devices_processes_and_kills_give_the_same_draws(tmp_path):
    want = digest(output(STUDY, REPS="3001", JAX_NUM_CPU_DEVICES="1"))
    for devices in "24":
        folder = tmp_path / devices
        kill_once_saved([python(STUDY, REPS="10000000", FOLDER=str(folder))], folder)
        close(digest(output(STUDY, REPS="3001", JAX_NUM_CPU_DEVICES=devices, FOLDER=str(folder))), want, 1e-10)

    kill_once_saved(two_processes(REPS="10000000", FOLDER=str(tmp_path / "shared")), tmp_path / "shared")
    processes = two_processes(REPS="3001", FOLDER=str(tmp_path / "shared"))
    try:
        for process in processes:
            out, errors = process.communicate(timeout=200)
            assert process.returncode == 0, errors
            close(digest(out), want, 1e-10)
    finally:
        for process in processes:
            process.kill()


def test_fingerprints_are_the_same_in_every_process():
    code = """
import jax, jaxecon as je
from jaxecon.runtime.staging import stage
def experiment(key):
    x, y = je.random.normal(key, (2, 30))
    return je.logit(x, y > 0), je.lasso(x, y, lam=0.1), je.lad(x, y)
program = stage(experiment, jax.random.key(0))[0].program
assert not program.callbacks
print(program.digest)
"""
    first, second = (output(code, PYTHONHASHSEED=seed) for seed in "12")
    assert first == second and "local" not in first
