"""What can be checked of the GPU's route without one."""

import jax
import numpy as np
import pytest
from estimators import ESTIMATORS, PATHS, REPEATS, X, cases
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support import same_fit

import jaxecon as je
from jaxecon.runtime import platform
from jaxecon.runtime.replication import default_batch_size
from jaxecon.runtime.staging import stage

CASES = cases(ESTIMATORS)


@pytest.mark.parametrize("name", CASES)
def test_a_batch_lowers_for_cuda_with_no_call_to_the_host(name):
    fit, outcomes = ESTIMATORS[name][:2]
    with platform.chosen(platform.ACCELERATOR):
        text = jax.export.export(jax.jit(jax.vmap(fit, (None, 0))), platforms=["cuda"])(X, outcomes).mlir_module()
    assert "stablehlo.while" in text and "lapack" not in text and "callback" not in text


@pytest.mark.parametrize("name", CASES)
def test_rows_stay_on_their_device(name, as_on_a_gpu, monkeypatch):
    """NumPy reads an array on one CPU device in place, but has to ask for one that is on two."""
    fit, (y, _), _, weighted = ESTIMATORS[name][:4]
    options = {"weights": REPEATS / 2} if weighted and name != "conditional_logit" else {}
    on_two = jax.device_put((X, y, options), NamedSharding(Mesh(jax.devices()[:2], ("all",)), PartitionSpec()))
    kind, sizes = type(on_two[0]), []
    to_host = kind.__array__
    with monkeypatch.context() as patch:
        patch.setattr(kind, "__array__", lambda self, *a, **k: (sizes.append(self.size), to_host(self, *a, **k))[1])
        found = fit(*on_two[:2], **on_two[2])
        if name not in PATHS and ESTIMATORS[name].predicts:
            found.predictions().confint()
        np.asarray(on_two[1])
    assert [size for size in sizes if size > 100] == [len(y)]
    same_fit(found, fit(X, y, **options), 1e-7)


def test_bad_values_on_a_device_are_named(as_on_a_gpu):
    y = jax.numpy.asarray(ESTIMATORS["logit"].outcomes[0])
    with pytest.raises(je.InputError, match="x2 is infinite at position 7"):
        je.logit(jax.numpy.asarray(X).at[7, 1].set(np.inf), y)
    with pytest.raises(je.InputError, match="must be 0 or 1, but one value is 2"):
        je.logit(X, y.at[3].set(2))
    with pytest.raises(je.InputError, match=r"weights is missing \(NaN\) at position 3"):
        je.logit(X, y, weights=y.at[3].set(np.nan))


def test_a_batch_is_as_wide_as_the_device_allows_and_no_wider_than_reps():
    program, device = stage(lambda key: je.random.normal(key, (50,)), jax.random.key(0))[0].program, jax.devices()[0]
    with platform.chosen(platform.ACCELERATOR):
        assert [default_batch_size(program, device, reps) for reps in (1, 100, 10**7)] == [1, 64, 2**16]
