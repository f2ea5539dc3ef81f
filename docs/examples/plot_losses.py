"""Plot the losses of a run that was killed and resumed over those of one that was not.

    python docs/examples/plot_losses.py calm.csv stormy.csv losses.png

Each line of a CSV file has a step, the number of ranks, and the loss.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
for name in ("calm", "stormy", "picture"):
    parser.add_argument(name)
options = parser.parse_args()
calm, stormy = (np.loadtxt(path, delimiter=",") for path in (options.calm, options.stormy))

figure = Figure(figsize=(7, 3.5), layout="constrained")
axes = figure.subplots()
axes.plot(calm[:, 0], calm[:, 2], color="#c9ced4", linewidth=6, label="left alone, on 1 rank")
for ranks, style, label in ((1, "-", "on 1 rank, until killed"), (2, "--", "resumed on 2 ranks")):
    steps, _, losses = stormy[stormy[:, 1] == ranks].T
    axes.plot(steps, losses, style, linewidth=1.4, label=label)
axes.set(xlabel="step", ylabel="loss")
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False)
figure.savefig(options.picture, dpi=110)

by_step = dict(calm[:, ::2])
largest = max(abs(loss - by_step[step]) for step, _, loss in stormy)
print(f"Wrote {options.picture}. The two runs' losses differ by at most {largest:.6f}.")
