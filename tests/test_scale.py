"""Checkpoints, devices and processes."""

import errno
import json
import os
import socket
import time

import numpy as np
import pytest
from support import ROOT, close, output, python

import jaxecon as je


def draw(key, scale=1.0):
    return {"z": scale * je.random.normal(key, (2,)), "test": je.Test(je.random.normal(key) ** 2, 1)}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_study_extends_and_loads_without_its_experiment(tmp_path):
    grid = {"scale": [1.0, 2.0]}
    je.simulate(draw, 100, grid=grid, checkpoint=tmp_path)
    extended, whole = (
        je.simulate(draw, 300, grid=grid, checkpoint=tmp_path),
        je.simulate(draw, 300, grid=grid),
    )
    saved = contents(tmp_path)
    close(
        je.simulate(draw, 50, grid=grid, checkpoint=tmp_path).at(scale=2).draws["z"],
        whole.at(scale=2).draws["z"][:50],
        0,
    )
    assert contents(tmp_path) == saved
    assert extended.tidy().equals(whole.tidy()) and je.load_study(tmp_path).tidy().equals(whole.tidy())


def test_another_study_is_refused_and_left_untouched(tmp_path):
    table = np.array([1.0, 2.0])
    je.simulate(lambda key: draw(key)["z"] @ table, 10, checkpoint=tmp_path)
    saved = contents(tmp_path)
    for experiment, options, cause in (
        (lambda key: draw(key)["z"] @ table, {"seed": 1}, "seed"),
        (lambda key, n: draw(key)["z"] @ table, {"grid": {"n": [1]}}, "grid"),
        (lambda key: draw(key)["z"] @ (table + 1e-9), {}, "experiment"),
        (lambda key: draw(key, 1.001)["z"] @ table, {}, "experiment"),
    ):
        with pytest.raises(je.InputError, match=f"different {cause}"):
            je.simulate(experiment, 20, checkpoint=tmp_path, **options)
    assert contents(tmp_path) == saved
    (tmp_path / "study.json").unlink()
    with pytest.raises(je.InputError, match="not a study"):
        je.simulate(draw, 10, checkpoint=tmp_path)


def test_after_an_upgrade_the_experiment_is_recognized_by_its_draws(tmp_path):
    je.simulate(draw, 10, checkpoint=tmp_path)
    manifest = json.loads((tmp_path / "study.json").read_text())
    (tmp_path / "study.json").write_text(json.dumps(manifest | {"versions": {}, "experiment": ["other"]}))
    with pytest.raises(je.InputError, match="different experiment"):
        je.simulate(lambda key: draw(key, 1.001), 20, checkpoint=tmp_path)
    close(je.simulate(draw, 20, checkpoint=tmp_path).draws["z"], je.simulate(draw, 20).draws["z"], 0)


def test_a_full_disk_or_a_damaged_file_loses_only_work(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    je.simulate(draw, 10, checkpoint=tmp_path)
    saved = contents(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        je.simulate(draw, 99, checkpoint=tmp_path)
    assert contents(tmp_path) == saved
    part = next(tmp_path.glob("*.npz"))
    part.write_bytes(part.read_bytes()[:-40])
    with pytest.warns(je.EstimationWarning, match="damaged"):
        close(je.simulate(draw, 99, checkpoint=tmp_path).draws["z"], je.simulate(draw, 99).draws["z"], 0)


def test_format_one_still_opens():
    """The folder was written by reference/make_checkpoint.py, and must never be written again."""
    study = je.load_study(ROOT / "tests/reference/checkpoint-1")
    draws = study.at(n=30).draws
    x, noise = np.asarray(je.random.normal(study.key(2), (2, 30)))
    fit = je.ols(x, x + noise)
    close(
        [*draws["ols"].pvalue[2], draws["ols"].r2[2], draws["wald"].pvalue[2]],
        [*fit.pvalue, fit.r2, fit.pvalue[1]],
    )
    close(draws["odds"].confint()[2], je.odds_ratios(je.logit(x, x + noise > 0)).confint())
    close(draws["lasso"].at("min").coef[2], je.lasso(x, x + noise, cv=3, n_lam=4).at("min").coef)
    assert study.reps == 3 and len(study.performance()) > 10 and draws["bootstrap"].draws.shape == (3, 5, 2)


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
from jaxecon.numerics.staging import stage
def experiment(key):
    x, y = je.random.normal(key, (2, 30))
    return je.logit(x, y > 0), je.lasso(x, y, lam=0.1), je.lad(x, y)
print(stage(experiment, jax.random.key(0))[0].program.digest)
"""
    first, second = (output(code, PYTHONHASHSEED=seed) for seed in "12")
    assert first == second and "local" not in first
