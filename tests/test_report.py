import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from maketables import ETable
from support import close

import jaxecon as je


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_summary_shows_the_numbers_and_the_covariance(d):
    fit = je.ols("y ~ x + f", d, vcov=je.Cluster("g"))
    row = next(line for line in str(fit).splitlines() if line.startswith("f[T.b]")).split()
    close(row[1:3], [fit.coef[2], fit.se[2]], 1e-4)
    assert "CR1, clustered by g (12 clusters)" in repr(fit) and "F(3, 11)" in fit.summary()
    assert "4 lags" in str(fit.with_vcov(je.HAC()))
    close(fit.tidy(0.9)[["lower", "upper"]], fit.confint(0.9))


def test_names_stay_text(d):
    name = "<script>$\\frac{$\x1b[2J"
    fit = je.ols(d[["x"]].set_axis([name], axis=1), d.y.rename("<b>"))
    page = fit._repr_html_()
    assert "<script>" not in page and "&lt;script&gt;" in page and "&lt;b&gt;" in page and "\x1b" not in str(fit)
    je.ols(d[["x"]].set_axis(["$\\frac{$"], axis=1), d.y).plot().figure.canvas.draw()


def test_a_batch_prints_and_tidies(d):
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), je.ols("y ~ x", d), je.ols("y ~ x", d[:50]))
    assert "batch of shape (2,)" in str(batch) and list(batch.tidy().batch) == [0, 0, 1, 1]
    close(je.wald(batch, "x = 0").pvalue, batch.pvalue[:, 1], 1e-7)


@pytest.mark.parametrize("form", ["tex", "html"])
def test_publication_table(d, form):
    logit = je.logit("b ~ x + f", d)
    results = [je.lpm("b ~ x + f", d), logit, je.margins(logit)]
    table = ETable(results, model_stats=["N", "r2", "pseudo_r2", "se_type"]).make(type=form)
    text = table if form == "tex" else table.as_raw_html() if hasattr(table, "as_raw_html") else str(table)
    for wanted in (
        *(f"{float(result.coef[1]):.3f}" for result in results),
        str(round(float(logit.r2_mcfadden), 3)),
        "240",
        "HC1",
    ):
        assert wanted in text


def test_plots_draw_the_results_on_the_given_axes(d):
    fit = je.logit("b ~ x + z + f", d)
    drawn = {
        "coefficients": lambda ax: fit.plot(ax),
        "curves": lambda ax: je.plots.curves(fit, "x", by="f", ax=ax),
        "roc": lambda ax: je.plots.roc(fit, ax=ax),
        "calibration": lambda ax: je.plots.calibration(fit, ax=ax),
        "effects": lambda ax: je.plots.individual_effects(fit, "x", ax=ax),
        "losses": lambda ax: je.plots.losses(ax=ax),
    }
    axes = dict(zip(drawn, plt.subplots(len(drawn))[1], strict=True))
    assert all(draw(axes[name]) is axes[name] for name, draw in drawn.items())
    close(axes["coefficients"].lines[0].get_xdata(), fit.coef[1:])
    close(axes["curves"].lines[2].get_ydata()[0], fit.predict(d[:1].assign(x=d.x.min(), z=d.z.mean(), f="c")))
    close(axes["roc"].lines[0].get_ydata(), je.roc(fit).tpr)
    assert sum(bar.get_height() for bar in axes["effects"].patches) == len(d)
