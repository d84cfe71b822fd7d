"""Summaries of a binary model's descriptive results."""

import numpy as np

from jaxecon.report.layout import Facts, Grid, Summary, count, number, numbers, render
from jaxecon.report.summaries import summary_of
from jaxecon.results.diagnostics import ROC, Classification, OutcomeSummary


def _percent(share: float) -> str:
    return f"{100 * float(share):.2f}%"


@summary_of.register
def _(result: Classification, level: float) -> Summary:
    if np.ndim(result.table) > 2:
        return render(f"Classification: a batch of shape {np.shape(result.table)[:-2]}")

    def counts(table: np.ndarray, labels: tuple[str, str]) -> list[tuple[str, ...]]:
        return [
            (label, *map(count, row), count(row.sum())) for label, row in zip(labels, np.round(table, 9), strict=True)
        ]

    def rates(table: np.ndarray, accuracy: float, baseline: float) -> list[tuple[str, ...]]:
        return [
            ("Correct", *map(_percent, np.diagonal(table) / table.sum(0)), _percent(accuracy)),
            ("Correct with a constant only", "", "", _percent(baseline)),
            ("Total gain", "", "", _percent(accuracy - baseline)),
            ("Percent gain", "", "", _percent((accuracy - baseline) / (1 - baseline))),
        ]

    table, expected, headings = (
        np.asarray(result.table),
        np.asarray(result.expected),
        ("Observed 0", "Observed 1", "Total"),
    )
    total = ("Total", *map(count, np.round(table.sum(0), 9)), count(np.round(table.sum(), 9)))
    predicted = [
        *counts(table, ("Predicted 0", "Predicted 1")),
        total,
        *rates(table, result.accuracy, result.baseline),
    ]
    averaged = counts(expected, ("Expected 0", "Expected 1")) + rates(
        expected, result.expected_accuracy, result.expected_baseline
    )
    return render(
        f"Classification: {result.outcome}",
        Grid((f"Cutoff {float(result.cutoff):g}", *headings), predicted),
        Facts([("Sensitivity", _percent(result.sensitivity)), ("Specificity", _percent(result.specificity))]),
        Grid(("Summing probabilities", *headings), averaged),
    )


@summary_of.register
def _(result: ROC, level: float) -> Summary:
    if np.ndim(result.auc):
        return render(f"ROC curve: a batch of shape {np.shape(result.auc)}")
    fpr, tpr, thresholds = map(np.asarray, (result.fpr, result.tpr, result.thresholds))
    marks = np.unique(np.searchsorted(fpr, [0.05, 0.1, 0.25, 0.5, 0.75, 0.9], side="right") - 1)
    rows = [(number(thresholds[i]), _percent(tpr[i]), _percent(1 - fpr[i])) for i in marks if i > 0]
    grid = Grid(("Threshold", "Sensitivity", "Specificity"), rows)
    return render(f"ROC curve: {result.outcome}", Facts([("Area under the curve", number(result.auc))]), grid)


@summary_of.register
def _(result: OutcomeSummary, level: float) -> Summary:
    counts = np.asarray(result.counts)
    if counts.ndim > 1:
        return render(f"Outcome summary: a batch of shape {counts.shape[:-1]}")
    frequencies = [(str(value), count(round(n, 9)), _percent(n / counts.sum())) for value, n in enumerate(counts)]
    columns = [numbers(column, 3) for part in (result.means, result.sds) for column in np.asarray(part).T]
    headings = ("", "Mean 0", "Mean 1", "Mean", "SD 0", "SD 1", "SD")
    return render(
        f"Outcome summary: {result.outcome}",
        Grid(("Outcome", "Count", "Share"), frequencies),
        Grid(headings, list(zip(result.names, *columns, strict=True))),
    )
