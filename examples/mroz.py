"""The classic analysis of married women's labor-force participation. The last table needs the maketables package."""

from pathlib import Path

import matplotlib.pyplot as plt
from maketables import ETable

import jaxecon as je

mroz = je.datasets.mroz()
formula = "lfp ~ k5 + k618 + age + wc + hc + lwg + inc"
lpm, logit, probit = (estimator(formula, mroz) for estimator in (je.lpm, je.logit, je.probit))
effects = je.margins(logit)

for result in (
    je.outcome_summary(logit),
    lpm,
    logit,
    probit,
    je.odds_ratios(logit),
    je.lr_test(je.logit("lfp ~ age + wc + hc + lwg + inc", mroz), logit),
    effects,
    je.margins(logit, "inc", by="k5"),
    logit.predictions(at={"k5": [0, 1, 2], "wc": ["no", "yes"]}),
    je.classification(logit),
    je.hosmer_lemeshow(logit),
    je.andrews(logit),
    je.roc(logit),
):
    print(result, end="\n\n")

figure, axes = plt.subplots(2, 3, figsize=(16, 9), layout="constrained")
effects.plot(axes[0, 0])
je.plots.individual_effects(effects, "inc", axes[0, 1])
je.plots.curves(logit, "age", by="k5", ax=axes[0, 2])
je.plots.roc(logit, axes[1, 0])
je.plots.calibration(logit, axes[1, 1])
je.plots.losses(axes[1, 2])
figure.savefig("mroz.png")

table = ETable(
    [lpm, logit, probit, effects, je.margins(probit)],
    model_heads=["LPM", "Logit", "Probit", "Logit effects", "Probit effects"],
    model_stats=["N", "r2", "pseudo_r2", "se_type"],
)
Path("mroz.tex").write_text(table.make(type="tex"))
print(table.df.to_string())
