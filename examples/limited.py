"""A model from each family of limited outcomes, on the Mroz data."""

import numpy as np
import pandas as pd

import jaxecon as je

mroz = je.datasets.mroz()
college = (mroz.wc == "yes") * 1 + (mroz.hc == "yes")
data = mroz.assign(
    graduates=pd.Categorical.from_codes(college, ["neither", "one", "both"], ordered=True),
    children=np.select([mroz.k5 > 0, mroz.k618 > 0], ["young", "school age"], "none"),
    top_coded=mroz.inc.clip(upper=30),
)

ordered = je.ordered_probit("graduates ~ age + inc", data)
nominal = je.multinomial_logit("children ~ age + wc", data)
count = je.hurdle("k618 ~ age + wc", data)
censored = je.tobit("top_coded ~ age + hc", data, left=None, right=30)
for fit in (ordered, nominal, count, censored):
    print(fit, je.margins(fit, "age"), sep="\n\n", end="\n\n")
je.plots.curves(nominal, "age").figure.savefig("limited.png")
