"""Summaries, frames and plots of results."""

from jaxecon.report.frames import anova, publication_frame, publication_statistic, tidy
from jaxecon.report.summaries import summarize

__all__ = ["anova", "publication_frame", "publication_statistic", "summarize", "tidy"]
