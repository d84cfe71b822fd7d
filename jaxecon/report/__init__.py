"""Summaries, frames and plots of results."""

from jaxecon.report import diagnostics, publication, study_figures  # noqa: F401  (some register their result types)
from jaxecon.report.figures import plot
from jaxecon.report.frames import augment, frame, tidy
from jaxecon.report.paths import tidy_path
from jaxecon.report.summaries import summarize

__all__ = ["augment", "frame", "plot", "publication", "summarize", "tidy", "tidy_path"]
