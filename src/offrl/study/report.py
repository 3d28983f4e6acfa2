"""Writing a folder's tables and its self-contained report, from its run folders alone."""

import hashlib
import re
from os import PathLike
from pathlib import Path

from offrl.data.rewards import SCHEMES
from offrl.evaluation import statistics
from offrl.pages import PAGE_MARK, render
from offrl.runs.folder import RunFolder
from offrl.runtime.errors import OffrlError, printable
from offrl.runtime.files import not_ours, write_atomically
from offrl.study import figures, paper_figures, tables
from offrl.study.outcome import StudyResults
from offrl.study.results import read_comparison, setting_text
from offrl.study.values import value_tables
from offrl.study.verdicts import changes_from_dense, verdicts_of

OUTPUTS = {
    "results.csv": rb"algorithm,dataset,reward,seed,status,score,.*",
    "results.md": rb"\| Dataset \| Reward \| Unit (\|[^\n]*\n)+\nFinal checkpoint[^\n]*\n",
    "results.tex": rb"% Needs \\usepackage\{booktabs\}\. Final checkpoint.*\\end\{tabular\}\n",
    "report.html": rb"<!doctype html>.*" + PAGE_MARK + rb".*</html>\s*",
}
"""Each output and its form, by which it is known as ours where the folder has no checksums."""
CHECKSUMS = ".report-checksums"


def require_own_outputs(folder: Path) -> None:
    """Refuse to replace what the user has written, or has changed."""
    listed = folder / CHECKSUMS
    for file in (folder / name for name in OUTPUTS if (folder / name).exists()):
        content = file.read_bytes()
        if not (
            _checksum(content) in listed.read_bytes()
            if listed.exists()
            else re.fullmatch(OUTPUTS[file.name], content, re.DOTALL)
        ):
            raise not_ours(file)


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest().encode()


def _write_outputs(folder: Path, texts: dict[str, str]) -> None:
    new = {folder / name: text.encode(errors="replace") for name, text in texts.items()}
    old = [file.read_bytes() for file in new if file.exists()]  # in case we are stopped between
    write_atomically(folder / CHECKSUMS, b"\n".join(map(_checksum, [*old, *new.values()])))
    for file, content in new.items():
        write_atomically(file, content)


def write_report(folder: str | PathLike[str], runs: list[RunFolder] | None = None) -> StudyResults:
    """Write results.csv, results.md, results.tex and report.html, for every run in `folder`.

    Runs from earlier code get columns of their own, which name its hash. `runs` is for studies.
    """
    path = Path(folder).expanduser()
    if RunFolder(path).selection_file.exists():
        raise OffrlError(f"{path} is a run of `offrl improve`, which writes its own report.html.")
    comparison = read_comparison(path, runs)
    require_own_outputs(path)
    verdicts = verdicts_of(comparison)
    table = tables.rows(comparison, verdicts)
    page = render(
        "report.html",
        title=printable(path.resolve().name),
        study=comparison,
        verdicts=verdicts,
        table=table,
        value_tables=value_tables(comparison),
        changes=changes_from_dense(comparison),
        scored_datasets=list(
            dict.fromkeys(run.dataset for run in comparison.runs if run.value is not None)
        ),
        colours=figures.colours(comparison),
        schemes=SCHEMES,
        figures=figures,
        paper_figures=paper_figures,
        statistics=statistics,
        setting_text=setting_text,
    )
    texts = {
        "results.csv": tables.as_csv(comparison),
        "results.md": tables.as_markdown(comparison, table),
        "results.tex": tables.as_latex(comparison, table),
        "report.html": page,
    }
    _write_outputs(path, texts)
    return StudyResults(comparison)
