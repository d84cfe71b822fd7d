"""A changed study is never accepted, an unchanged one is never refused, and damage costs only the damaged file."""

import errno
import functools
import json
import os
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from support import ROOT, close

import jaxecon as je
from jaxecon.simulation import fingerprint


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
    with pytest.raises(je.InputError, match="different experiment"):
        je.simulate(draw, 10, checkpoint=tmp_path)


def test_a_folder_of_other_files_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(je.InputError, match="not a study"):
        je.simulate(draw, 10, checkpoint=tmp_path)


def test_after_an_upgrade_the_experiment_is_recognized_by_its_draws(tmp_path, monkeypatch):
    je.simulate(draw, 10, checkpoint=tmp_path)
    monkeypatch.setattr(fingerprint, "__version__", "99")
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


@pytest.mark.parametrize("folder", sorted(ROOT.glob("tests/reference/checkpoint-*")), ids=lambda folder: folder.name)
def test_every_format_still_opens(folder):
    """Each folder was written by reference/make_checkpoint.py, and must never be written again."""
    study = je.load_study(folder)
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


@pytest.mark.slow
@pytest.mark.parametrize("folder", sorted(ROOT.glob("tests/reference/checkpoint-*")), ids=lambda folder: folder.name)
def test_every_format_resumes_with_the_same_random_numbers(folder, tmp_path):
    from reference.make_checkpoint import experiment

    stored = je.load_study(folder).at(n=30).draws
    je.simulate(experiment, 5, grid={"n": [30]}, checkpoint=shutil.copytree(folder, tmp_path / "study"))
    longer = je.load_study(tmp_path / "study").at(n=30).draws
    assert longer["ols"].coef.shape == (5, 2)
    close(longer["bootstrap"].draws[:3], stored["bootstrap"].draws)


def through_a_callback(cut, key):
    shape = jax.ShapeDtypeStruct((), float)
    return jax.pure_callback(lambda z: 1.0 * (z > cut), shape, je.random.normal(key), vmap_method="expand_dims")


def test_a_change_inside_a_callback_is_noticed_however_rarely_it_matters(tmp_path):
    for _ in range(2):
        je.simulate(functools.partial(through_a_callback, 3.9), 50_000, checkpoint=tmp_path)
    saved = contents(tmp_path)
    with pytest.raises(je.InputError, match="different experiment"):
        je.simulate(functools.partial(through_a_callback, 3.7), 60_000, checkpoint=tmp_path)
    assert contents(tmp_path) == saved


class Noise:
    def __repr__(self):
        return f"<Noise object at 0x{id(self):016X}>"  # as Windows prints it


def test_rounding_and_addresses_do_not_make_another_study(tmp_path):
    held = [Noise(), Noise()]
    for reps, beta, noise in zip((5, 9), (np.array([0.3, 0.7]), np.nextafter([0.3, 0.7], 1)), held, strict=True):
        je.simulate(lambda key, noise, b=beta: b * draw(key)["z"], reps, grid={"noise": [noise]}, checkpoint=tmp_path)
    assert je.load_study(tmp_path).reps == 9


def test_a_round_number_and_the_store_of_code_do_not_make_another_study(tmp_path, monkeypatch):
    fixed = np.cos(np.arange(20))

    def experiment(scale, key):
        y = scale * je.random.normal(key, (20,))
        return je.ols(fixed, y).coef, je.mestimate(lambda b, y: (y - scale * b) ** 2, 0.0, y).coef

    je.simulate(functools.partial(experiment, 0.5), 3, checkpoint=tmp_path)
    monkeypatch.setenv("JAXECON_CACHE_DIR", "off")
    je.simulate(functools.partial(experiment, 0.5 + 2e-16), 5, checkpoint=tmp_path)
    assert je.load_study(tmp_path).reps == 5


def test_of_two_studies_started_together_one_gets_the_folder(tmp_path):
    def run(folder, scale):
        try:
            return je.simulate(lambda key: draw(key, scale)["z"], 50, checkpoint=folder).draws
        except je.InputError:
            return None

    for attempt in range(5):
        with ThreadPoolExecutor(2) as pool:
            found = pool.map(functools.partial(run, tmp_path / str(attempt)), [1.0, 2.0])
        (winner,) = (draws for draws in found if draws is not None)
        close(je.load_study(tmp_path / str(attempt)).draws, winner, 0)


@pytest.mark.parametrize("pattern", ["*.npz", "*.json"])
def test_a_flipped_bit_costs_only_its_file(tmp_path, pattern):
    good = je.simulate(je.random.normal, 100, checkpoint=tmp_path).draws
    saved, victim = contents(tmp_path), next(tmp_path.glob(pattern))
    for position in np.random.default_rng(0).integers(8 * len(saved[victim.name]), size=60):
        for path in tmp_path.iterdir():
            path.write_bytes(saved[path.name]) if path.name in saved else path.unlink()
        damaged = bytearray(saved[victim.name])
        damaged[position // 8] ^= 1 << position % 8
        victim.write_bytes(damaged)
        with warnings.catch_warnings(action="ignore", category=je.EstimationWarning):
            close(je.simulate(je.random.normal, 100, checkpoint=tmp_path).draws, good, 0)


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "study.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(je.InputError, match=r"format 99.*Upgrade"):
        je.load_study(tmp_path)
