"""Food expenditure fans out with income, which the mean regression hides."""

import matplotlib.pyplot as plt
import numpy as np

import jaxecon as je

engel = je.datasets.engel()
fit = je.quantile("foodexp ~ income", engel, tau=[0.1, 0.25, 0.5, 0.75, 0.9], vcov="nid")
print(fit, fit[2], je.equal_slopes(fit), sep="\n\n")

process = je.quantile("foodexp ~ income", engel, tau=np.arange(2, 19) / 20)
figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), sharey=True, layout="constrained")
process.plot(left)
je.bootstrap(process, reps=499).plot(right)
figure.savefig("engel.png")
