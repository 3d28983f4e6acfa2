"""Tables and the report, from run folders with chosen results."""

import base64
import copy
import csv
import json
import os
import re
import shutil
from xml.etree import ElementTree

import pytest
from toys import TINY

import offrl
from offrl.cli.printing import print_comparison
from offrl.runs.folder import RunFolder
from offrl.runtime.files import write_json, write_page
from offrl.study import figures
from offrl.study.results import read_comparison
from offrl.study.verdicts import changes_from_dense, verdicts_of


@pytest.fixture(scope="module")
def real_run(tank_file, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    options = {"env": "Tank-v0", "reference_returns": (-100, 0), "settings": TINY["bc"]}
    offrl.train("bc", tank_file, out=out, steps=25, **options)
    return RunFolder(out)


@pytest.fixture
def add(real_run, tmp_path):
    def add(algorithm, scores, reward="dense", data=(), task=(), settings=(), episodes=10, **more):
        for seed, score in enumerate(scores):
            record = copy.deepcopy(real_run.record()) | {"algorithm": algorithm, "seed": seed}
            record["reward"]["name"] = reward
            record |= more
            for key, changes in (("data", data), ("task", task), ("settings", settings)):
                record[key].update(changes)
            folder = RunFolder(tmp_path / f"run-{len(list(tmp_path.iterdir())):03}")
            folder.path.mkdir()
            write_json(folder.record_file, record)
            if score is None:
                folder.fail("it <b>broke</b>")
            elif record["estimated"]:
                span = {"estimate": score, "low": score - 13, "high": score + 14}
                others = {"models": span, "fitted_q": None, "reasons": [], "verdict": "unclear"}
                folder.finish(
                    {"status": "done", "train_seconds": 1, "behaviour": 15, **span, **others}
                )
            else:
                mean = score - 100
                result = {"score": score, "return_mean": mean, "returns": [mean] * episodes}
                folder.finish(real_run.result() | result)

    return add


def test_the_verdict_names_a_winner_only_when_seeds_allow(add, tmp_path):
    add("dt", [90, 91, 92])
    add("iql", [50, 52, 54])
    add("dt", [60, 70, 80], "sparse")
    add("iql", [45, 65, 85], "sparse")
    comparison = offrl.write_report(tmp_path).comparison
    assert [each.headline for each in verdicts_of(comparison)] == [
        "dt is best",
        "Too close to call",
    ]
    assert [each.estimate.value for each in changes_from_dense(comparison)] == [-21, 13]
    assert "| **91.0 ± 1.0** [88.5, 93.5] | 52.0 ± 2.0 " in (tmp_path / "results.md").read_text()
    assert r"\textbf{91.0 $\pm$ 1.0} & 52.0 $\pm$ 2.0" in (tmp_path / "results.tex").read_text()
    page = (tmp_path / "report.html").read_text()
    assert page.count('src="data:image/svg') == page.count("src=") == 6
    assert set(re.findall(r'href="(.*?)"', page)) <= {
        f"#{i}" for i in re.findall(r'id="(.*?)"', page)
    }


def test_neither_more_episodes_nor_copied_runs_narrow_an_interval(add, tmp_path):
    add("dt", [60, 70, 80], episodes=1000)
    shutil.copytree(tmp_path / "run-000", tmp_path / "copy")
    assert read_comparison(tmp_path).cell("tank", "dense", "dt").values == [60, 70, 80]


def test_unlike_runs_are_never_pooled(add, tmp_path):
    add("dt", [1, 2])
    add("dt", [3, 4], settings={"steps": 50})
    add("dt", [5, 6], data={"hash": "f" * 64})
    add("dt", [7, 8], task={"env": "Tank-v1"})
    comparison = read_comparison(tmp_path)
    assert comparison.methods == ["dt steps=25", "dt steps=50"]
    cells = [seeds for row in comparison.rows for seeds in comparison.scored(*row).values()]
    assert sorted(cells) == [[1, 2], [3, 4], [5, 6], [7, 8]]


def test_without_references_returns_are_raw_and_stay_out_of_aggregates(add, tmp_path):
    add("dt", [60, 70], task={"reference_returns": None})
    comparison = offrl.write_report(tmp_path).comparison
    assert "| raw return | -35.0 ± 7.1" in (tmp_path / "results.md").read_text()
    assert comparison.across_datasets("dense") == {}


def test_failures_show_and_users_text_stays_text(add, tmp_path):
    name = "=cmd|<script>$x^$ 50%_\\input{a}"
    add("dt", [60, None, 80], data={"name": name})
    add("iql", [None], data={"name": name})
    offrl.write_report(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "2 runs failed" in page
    assert "it &lt;b&gt;broke" in page
    assert "<script>" not in page
    assert str(tmp_path) not in page
    with (tmp_path / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["status"] for row in rows] == ["done", "failed", "done", "failed"]
    assert (rows[0]["dataset"], rows[0]["return_mean"], rows[1]["score"]) == (f"'{name}", "-40", "")
    assert r"50\%\_\textbackslash{}input\{a\}" in (tmp_path / "results.tex").read_text()
    assert r"=cmd\|\<script\>" in (tmp_path / "results.md").read_text()


@pytest.mark.parametrize(
    "change",
    [
        *({"code": "12345678"}, {"revision": 2}, {"eval_episodes": 3}, {"env_code": "12345678"}),
        *({"adjustments": {"sole_rewards": 4}}, {"versions": "offrl"}, {"versions": "jax"}),
    ],
)
def test_runs_that_were_made_otherwise_are_neither_pooled_nor_dropped(
    add, real_run, tmp_path, change
):
    if "versions" in change:
        change = {"versions": real_run.record()["versions"] | {change["versions"]: "0.0.1"}}
    add("dt", [1, 2])
    add("dt", [3, 4, 5], **change)
    assert sorted(read_comparison(tmp_path).scored("tank", "dense").values()) == [[1, 2], [3, 4, 5]]


@pytest.mark.parametrize("name", ["results.csv", "results.md", "results.tex", "report.html"])
def test_an_output_that_the_user_changed_or_wrote_is_kept(add, tmp_path, name):
    add("dt", [1])
    offrl.write_report(tmp_path)
    (tmp_path / ".report-checksums").unlink()  # as when a folder is copied without hidden files
    offrl.write_report(tmp_path)
    for text in ((tmp_path / name).read_text() + "My notes\n", "Mine"):
        (tmp_path / name).write_text(text)
        with pytest.raises(offrl.OffrlError, match=f"{name} was not written by offrl"):
            offrl.write_report(tmp_path)
        assert (tmp_path / name).read_text() == text
        (tmp_path / ".report-checksums").unlink(missing_ok=True)


def test_every_output_has_the_estimators_interval_and_none_suggests_a_loser(add, tmp_path, capsys):
    for reward in ("dense", "sparse"):
        add("cql", [11.0, 11.5 + (reward == "sparse")], reward, estimated=True)
    comparison = offrl.write_report(tmp_path).comparison
    print_comparison(comparison)
    texts = {file.suffix: file.read_text() for file in tmp_path.glob("re*.*")}
    console = capsys.readouterr().out
    for text in (console, texts[".md"], texts[".tex"], texts[".html"]):
        assert "-2.0, 25.5" in text
        assert "Try cql" not in text
    assert "-2.0,25.0" in texts[".csv"]
    assert "No method is estimated above the logs" in console
    assert (
        re.findall(r"(?:averages|mean return|logs earned) ([\d.-]*\d)", texts[".html"])
        == ["15.0"] * 4
    )
    assert changes_from_dense(comparison)[0].reading == "too close to call"
    for draw, shown in (
        (figures.seeds_and_intervals, "tank"),
        (figures.reward_slopes, ["tank"]),
        (figures.score_against_time, ["tank"]),
    ):
        limits = draw(comparison, shown).axes[0].dataLim
        assert (limits.xmin if shown == "tank" else limits.ymin) == -2
    add("iql", [16.0, 17.0], estimated=True)
    assert "Try iql first" in verdicts_of(read_comparison(tmp_path))[0].detail


def damaged(content):
    """As text, `content` with each of its values in turn lost or of another type."""
    yield from ("", "[]", "null", '{"format": 1}', '{"status": "done"}', "[" * 10**5)
    for key in content:
        for value in (None, "x", [], {}, float("nan")):
            yield json.dumps(content | {key: value})
        yield json.dumps({k: x for k, x in content.items() if k != key})


@pytest.mark.parametrize("name", ["run.json", "result.json", "metrics.jsonl"])
def test_a_damaged_or_foreign_file_costs_only_its_own_run(add, tmp_path, name, monkeypatch):
    monkeypatch.setattr("offrl.pages.embedded", lambda *arguments: "")
    add("dt", [60, 70, 80])
    file = tmp_path / "run-002" / name
    whole = json.loads(file.read_text()) if file.exists() else {"step": 1, "score": 5.0}
    for text in damaged(whole):
        file.write_text(text)
        comparison = offrl.write_report(tmp_path).comparison
        assert {60, 70} <= {run.value for run in comparison.runs}
        assert all(
            isinstance(value, float | int) for run in comparison.runs for _, value in run.curve
        )


def test_odd_bytes_in_names_break_no_output(add, tmp_path, capsys):
    add("dt", [60, 70], data={"name": "a\x1b[2J\udce9"})
    folder = tmp_path / os.fsdecode(b"\xe9tude")
    folder.mkdir()
    for run in tmp_path.glob("run-*"):
        run.rename(folder / os.fsdecode(run.name.encode() + b"\xe9"))
    print_comparison(offrl.write_report(folder).comparison)
    assert "a?[2J?" in capsys.readouterr().out
    pictures = re.findall(r"base64,([^\"]*)", (folder / "report.html").read_text())
    assert {ElementTree.fromstring(base64.b64decode(x)).tag[-3:] for x in pictures} == {"svg"}


def test_a_page_that_the_user_edited_is_kept(tmp_path):
    write_page(page := tmp_path / "analysis.html", "<p>first</p>")
    write_page(page, "<p>second</p>")
    page.write_text(page.read_text().replace("second", "mine"))
    with pytest.raises(offrl.OffrlError, match="has been changed"):
        write_page(page, "<p>third</p>")


def test_a_compact_table_has_the_chosen_columns_and_their_mean_scores(add, tmp_path):
    for name, dataset, scores in [
        ("dt", "a", [90, 92]),
        ("dt", "b", [70, 72]),
        ("iql", "a", [50, 52, None]),
        ("iql", "b", [80, 82]),
        ("bc", "a", [99, 99]),
    ]:
        add(name, scores, data={"name": dataset})
    lines = offrl.write_report(tmp_path).select(["iql", "dt"]).latex(compact=True).splitlines()
    assert [line for line in lines if "&" in line] == [
        r"Dataset & iql & dt \\",
        r"a & 51.0 $\pm$ 1.4 (1 failed) & \textbf{91.0 $\pm$ 1.4} \\",
        r"b & \textbf{81.0 $\pm$ 1.4} & 71.0 $\pm$ 1.4 \\",
        r"Mean of 2 & 66.0 & 81.0 \\",
    ]
