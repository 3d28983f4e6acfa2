"""What a study gives back to Python: its frames, figures and table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from matplotlib.figure import Figure

from offrl.evaluation.objective import ESTIMATE, Objective
from offrl.pages.drawing import drawn, save_pdfs
from offrl.runtime.errors import OffrlError, unknown_name
from offrl.study import figures, paper_figures, tables
from offrl.study.results import Comparison
from offrl.study.verdicts import changes_from_dense, verdicts_of

if TYPE_CHECKING:
    import polars as pl

Drawings = dict[tuple[str, str | None], Callable[..., Figure]]
"""By the figure's name, and the dataset or the reward that it is of."""


@dataclass(frozen=True, repr=False)
class StudyResults:
    """The results of a study, as `run_study` and `write_report` return them."""

    comparison: Comparison

    @property
    def folder(self) -> Path:
        """The study's folder, which holds report.html and the runs."""
        return self.comparison.folder

    @cached_property
    def runs(self) -> "pl.DataFrame":
        """A row for each run, with its result as `value` and a column for each varied setting."""
        from offrl.study.frames import runs_frame

        return runs_frame(self.comparison)

    @cached_property
    def curves(self) -> "pl.DataFrame":
        """A row for each logged step of each run. `value` is null where no episodes were played."""
        from offrl.study.frames import curves_frame

        return curves_frame(self.comparison)

    @property
    def figure_names(self) -> list[str]:
        """The figures that this study has the results for."""
        return list(dict.fromkeys(name for name, _ in self._drawings))

    def select(self, variants: Sequence[str]) -> "StudyResults":
        """Only these columns of the table, in this order. Nothing is written."""
        for name in variants or [""]:
            if name not in self.comparison.methods:
                raise unknown_name("variant", name, self.comparison.methods)
        runs = [run for run in self.comparison.runs if run.method in variants]
        return StudyResults(replace(self.comparison, runs=runs, order=tuple(variants)))

    def figure(
        self,
        name: str,
        *,
        dataset: str | None = None,
        reward: str | None = None,
        band: str | None = None,
        width: float | None = None,
    ) -> Figure:
        """A new Matplotlib figure. If it is of one dataset or reward, the default is the first.

        The `band` around a curve is its 95% "interval", its "standard_error", the "range" of the
        seeds, or "none". `width` is in inches.
        """
        if band and name not in ("learning_curves", "data_amount"):
            raise OffrlError(f"The figure {name} has no band to choose.")
        if band and band not in paper_figures.BANDS:
            raise unknown_name("band", band, paper_figures.BANDS)
        if name not in self.figure_names:
            raise unknown_name("figure for this study", name, self.figure_names)
        subjects = [subject for own, subject in self._drawings if own == name]
        kind = "dataset" if name in BY_DATASET else "reward" if name in BY_REWARD else None
        asked = {"dataset": dataset, "reward": reward}
        for other, value in asked.items():
            if value is not None and other != kind:
                raise OffrlError(f"The figure {name} shows every {other}, so it takes none.")
        subject = asked.get(kind or "") or subjects[0]
        if subject not in subjects:
            raise unknown_name(str(kind), subject, map(str, subjects))
        options = {"band": band} if band else {}
        return drawn(partial(self._drawn, name, subject, width, **options))

    def _drawn(self, name: str, subject: Any, width: float | None = None, **options: str) -> Figure:
        figure = self._drawings[name, subject](**options)
        if name in BY_DATASET:  # which the report says in its headings
            figure.suptitle(subject, x=0.01, ha="left", size="large")
        figure.set_figwidth(width or figure.get_figwidth())
        return figure

    def save_figures(self, folder: str | PathLike[str] | None = None) -> list[Path]:
        """Write every figure as a PDF, by default into the study's folder `figures`."""
        named = {"-".join(filter(None, x)): partial(self._drawn, *x) for x in self._drawings}
        return save_pdfs(named, Path(folder).expanduser() if folder else self.folder / "figures")

    def latex(self, *, compact: bool = False) -> str:
        """The main table, as in results.tex. It needs the booktabs package.

        A `compact` one has no intervals and no column for a sole reward, and ends with mean scores.
        """
        table = tables.rows(self.comparison, verdicts_of(self.comparison))
        return tables.as_latex(self.comparison, table, compact)

    def markdown(self) -> str:
        """The main table, as in results.md."""
        comparison = self.comparison
        return tables.as_markdown(comparison, tables.rows(comparison, verdicts_of(comparison)))

    @cached_property
    def _drawings(self) -> Drawings:
        comparison = self.comparison
        scored = [run for run in comparison.runs if run.value is not None]
        played = [run for run in scored if Objective.of(run.record).has_curve]
        ranked = [run for run in scored if run.measure != ESTIMATE]
        rivalled = [x for x in comparison.rewards if paper_figures.pairs(comparison, x)]
        pooled = [x for x in comparison.rewards if comparison.across_datasets(x)]
        shown = {
            "learning_curves": played,
            "performance_profile": ranked,
            "probability_of_improvement": [run for run in ranked if run.reward in rivalled],
            "aggregates": [run for run in scored if run.reward in pooled],
            "data_amount": [run for run in scored if run.data_fraction],
            "scores": scored,
            "seed_curves": played,
            "matching": [run for run in scored if "targets" in run.result],
        }
        found: Drawings = {}
        for name, runs in shown.items():
            subjects = (run.dataset if name in BY_DATASET else run.reward for run in runs)
            for subject in dict.fromkeys(subjects):
                found[name, subject] = partial((BY_DATASET | BY_REWARD)[name], comparison, subject)
        datasets = list(dict.fromkeys(run.dataset for run in scored))
        if changes_from_dense(comparison):
            found["reward_density", None] = partial(figures.reward_slopes, comparison, datasets)
        if datasets:
            found["training_time", None] = partial(figures.score_against_time, comparison, datasets)
        return found

    def __repr__(self) -> str:
        return self.markdown()

    def _repr_markdown_(self) -> str:
        return self.markdown()


BY_DATASET: dict[str, Callable[[Comparison, str], Figure]] = {
    "scores": figures.seeds_and_intervals,
    "seed_curves": figures.learning_curves,
    "matching": figures.matched_histograms,
}
BY_REWARD: dict[str, Callable[[Comparison, str], Figure]] = {
    "learning_curves": paper_figures.mean_curves,
    "performance_profile": paper_figures.profiles,
    "probability_of_improvement": paper_figures.improvement,
    "aggregates": figures.aggregates,
    "data_amount": paper_figures.data_amount,
}
