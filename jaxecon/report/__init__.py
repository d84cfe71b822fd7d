"""Summaries, frames and plots of results."""

from jaxecon.report import diagnostics, study_figures  # noqa: F401  (they register their result types)
from jaxecon.report.figures import plot
from jaxecon.report.frames import anova, publication_frame, publication_statistic, tidy
from jaxecon.report.paths import tidy_path
from jaxecon.report.summaries import summarize

__all__ = ["anova", "plot", "publication_frame", "publication_statistic", "summarize", "tidy", "tidy_path"]
