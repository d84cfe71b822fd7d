"""Compiled code is kept between runs, is never stale, holds no data, and costs only time when it cannot be kept."""

import os
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import core
from jax.interpreters import batching, mlir
from support import close, output

import jaxecon as je
from jaxecon.runtime import replication, store
from jaxecon.runtime.compiling import compiled

SECRET = 123456.789
COMPILES = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: COMPILES.append("backend_compile" in event)
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXECON_CACHE_DIR", str(tmp_path))
    replication._compiler.cache_clear()
    return store._folder()


def tripled():
    """Call a function that this process has not compiled, and say whether that took a compilation."""
    function = compiled()(lambda x: 3 * x)
    compiled()(jnp.negative)(np.ones(1, np.float16))
    COMPILES.clear()
    close(result := function(np.arange(4.0)), [0, 3, 6, 9])
    assert jax.typeof(result) == jax.typeof(np.arange(4.0))
    return any(COMPILES)


def anew(experiment):
    replication._compiler.cache_clear()
    return je.simulate(experiment, 4).draws


def test_a_second_process_compiles_nothing_and_gets_the_same_numbers(tmp_path):
    code = """
import jax, numpy as np, jaxecon as je
names = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, fun_name="", **__: names.append(fun_name * ("backend_compile" in event)))
draws = je.simulate(lambda key: je.ols((z := je.random.normal(key, (40, 17)))[:, 1:], z[:, 0]).se, 3).draws
fit = je.ols(np.cos(np.arange(9)), np.arange(9))
print(np.append(draws, fit.se).tobytes().hex(), "chunk" in str(names), "cholesky" in str(names))
"""
    first, second = (output(code, JAXECON_CACHE_DIR=str(tmp_path), JAX_NUM_CPU_DEVICES="1").split() for _ in range(2))
    assert first[1:] == ["True", "True"] and second == [first[0], "False", "False"]


def test_other_versions_machines_and_settings_compile_for_themselves(folder, monkeypatch):
    assert tripled() and not tripled()
    for owner, name, value in ((jax, "__version__", "9"), (store, "_machine", str), (store, "cores", int)):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            assert tripled()
    with jax.default_device(jax.devices()[1]):
        assert tripled() and not tripled()
    assert not tripled()


def test_arguments_that_are_not_read_are_not_confused(folder):
    first, second = compiled()(lambda a, b: -a), compiled()(lambda a, b: -b)
    assert (first(1.0, 2.0), second(1.0, 2.0)) == (-1, -2)


def test_a_changed_rule_or_primitive_is_noticed(folder):
    def with_slope(slope):
        function = jax.custom_jvp(lambda x: x)
        function.defjvp(lambda x, dx: (x[0], slope * dx[0]))
        return lambda key: jax.grad(function)(je.random.normal(key))

    def with_lowering(factor):
        primitive = core.Primitive("scaled")
        primitive.def_abstract_eval(lambda x: x)
        mlir.register_lowering(primitive, mlir.lower_fun(lambda x: 0 * x + factor, multiple_results=False))
        batching.defvectorized(primitive)
        return lambda key: primitive.bind(je.random.normal(key))

    for build in (with_slope, with_lowering):
        for value in (2.0, 3.0):
            close(anew(build(value)), [value] * 4)


def test_changed_source_is_compiled_again(folder, monkeypatch):
    counts = []
    for source in ("old", "old", "new"):
        monkeypatch.setattr(replication, "_LOWERING_CODE", source)
        COMPILES.clear()
        anew(je.random.normal)
        counts.append(any(COMPILES))
    assert counts == [True, False, True]


def test_no_data_is_kept(folder):
    column = SECRET + np.arange(3.0)
    inner = jax.jit(lambda z: z * column)
    experiments = [
        lambda key: je.random.normal(key) * column + SECRET,
        lambda key: inner(je.random.normal(key)),
        lambda key: jax.lax.map(lambda z: z * SECRET, je.random.normal(key, (3,))),
    ]
    for experiment in experiments:
        close(anew(experiment)[2], experiment(jax.random.fold_in(jax.random.key(0), 2)), 1e-12)
    for loss in (lambda b, y: (y + SECRET - b) ** 2, lambda b, y: jnp.sum((inner(1.0) + y - b) ** 2)):
        assert je.mestimate(loss, 0.0, column).coef > 2 * SECRET
    kept = b"".join(zlib.decompress(path.read_bytes()[32:]) for path in folder.iterdir())
    assert kept and np.float64(SECRET).tobytes() not in kept and b"123456.7" not in kept


def test_damage_is_repaired_and_a_full_disk_costs_only_time(folder, monkeypatch):
    tripled()
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    with monkeypatch.context() as patch:
        patch.setattr(store.Path, "replace", lambda *_: (_ for _ in ()).throw(OSError("No space left on device")))
        before = set(folder.iterdir())
        assert tripled() and set(folder.iterdir()) == before
    assert tripled() and not tripled()


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="needs POSIX permissions")
def test_the_folder_is_private_and_one_that_is_not_is_left_alone(folder):
    tripled()
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))
    folder.chmod(0o777)
    assert tripled()


def test_the_oldest_entries_make_room_and_other_files_stay(folder, monkeypatch):
    tripled()
    old, notes = folder / f"{'0' * 64}.code", folder / "notes.txt"
    for path in (old, notes):
        path.write_bytes(bytes(2**20))
        os.utime(path, (0, 0))
    monkeypatch.setattr(store, "MAX_BYTES", 2**20)
    store._trim(folder)
    assert notes.exists() and not old.exists() and not tripled()


def test_it_can_be_turned_off_and_yields_to_jaxs_own_cache(folder, monkeypatch):
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        assert tripled() and tripled()
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
    monkeypatch.setenv("JAXECON_CACHE_DIR", "off")
    assert tripled() and tripled() and not folder.exists()


def test_the_progress_bar_says_when_it_is_compiling(folder, capsys):
    je.simulate(lambda key, n: je.ols(*je.random.normal(key, (2, n))).coef, 5, grid={"n": [8, 9]}, progress=True)
    assert "compiling" in capsys.readouterr().err
