"""A study as a dict: objects, variants, frames, tuning, figures and LaTeX."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from toys import TINY, Tank, tank_arrays, write_hdf5

import offrl
from offrl import Dataset, OffrlError, algorithms, kit
from offrl.algorithms.cloning.bc import BC
from offrl.study import tables, tuning
from offrl.study.definition import study_from
from offrl.study.grid import Grid
from offrl.study.verdicts import verdicts_of

COMMON = {"seeds": 2, "steps": 100, "eval_episodes": 2, "env": Tank}


def tank(name="tank", **options):
    return Dataset.from_arrays(**tank_arrays(**options)).named(name)


def doubled(steps):
    return 2 * steps.rewards


@pytest.fixture(autouse=True)
def private_registry(monkeypatch):
    monkeypatch.setattr(algorithms, "_REGISTRY", dict(algorithms._REGISTRY))


@pytest.fixture(scope="module")
def asked():
    return COMMON | {
        "algorithms": ["bc", "ours"],
        "datasets": [tank(), tank("good", good_share=1.0)],
        "rewards": ["dense", doubled],
        "settings": {
            "bc": TINY["bc"],
            "ours": TINY["bc"] | {"algorithm": "bc", "learning_rate": (1e-6, 3e-2)},
        },
        "per_dataset": {"good": {"env": Tank(), "settings": {"bc": {"learning_rate": 5e-3}}}},
    }


@pytest.fixture(scope="module")
def study(asked, tmp_path_factory):
    def probe(step, policy):
        return {"valve": policy.predict([[5000, 7]]).item()}

    return offrl.run_study(asked, tmp_path_factory.mktemp("study"), probe=probe, workers=1)


def test_the_frames_have_a_row_per_run_and_a_column_per_varied_setting(study):
    runs, curves = study.runs, study.curves
    assert runs["status"].to_list() == ["done"] * 24
    assert "hidden" not in runs.columns
    assert set(runs.select("variant", "dataset", "learning_rate").rows()) == {
        ("bc", "tank", 2e-3),
        ("bc", "good", 5e-3),
        *((f"ours learning_rate={x}", y, x) for x in (1e-6, 3e-2) for y in ("tank", "good")),
    }
    assert set(runs.select("algorithm", "reward").rows()) == {
        (x, y) for x in ("bc", "ours") for y in ("dense", "doubled")
    }
    keys = ["variant", "dataset", "reward", "seed", "learning_rate", "value"]
    assert curves.filter(step=100).select(keys).equals(runs.select(keys))
    assert curves["valve"].is_between(0, 100).all()
    assert offrl.write_report(study.folder).runs.equals(runs)


def test_a_studys_run_is_what_train_gives_and_is_reused(study, asked, caplog):
    data = asked["datasets"][1]
    settings = TINY["bc"] | {"learning_rate": 3e-2}
    policy = offrl.train("bc", data, steps=100, seed=1, settings=settings | {"held_out": 0.2})
    (row,) = study.runs.filter(
        dataset="good", reward="dense", seed=1, learning_rate=3e-2
    ).to_dicts()
    assert row["value"] == pytest.approx(offrl.evaluate(policy, Tank, episodes=2).return_mean)
    with caplog.at_level("INFO", "offrl"):
        offrl.run_study(asked, study.folder)
    assert "24 runs in" in caplog.text and "0 to do" in caplog.text
    assert not list(study.folder.glob(".shared-data/*")), "the user's data is left in the folder"


def test_a_method_that_ignores_rewards_is_trained_once(study):
    dense, other = (study.runs.filter(reward=name) for name in ("dense", "doubled"))
    assert dense.select("train_seconds", "value").equals(other.select("train_seconds", "value"))
    assert offrl.load_policy(other["folder"][0]).about.reward.name == "doubled"


def test_every_figure_is_an_object_and_a_pdf(study, tmp_path):
    figure = study.figure("learning_curves", reward="doubled")
    curve = study.curves.filter(dataset="good", reward="doubled", variant="bc").drop_nulls("value")
    means = curve.group_by("step").agg(pl.mean("value")).sort("step")
    np.testing.assert_allclose(figure.axes[0].lines[0].get_xydata(), means.to_numpy())
    band = study.figure("learning_curves", reward="doubled", band="range").axes[0].collections[0]
    assert set(band.get_paths()[0].vertices[:, 1]) == set(curve["value"])
    files = study.save_figures(tmp_path)
    assert {file.stem.partition("-")[0] for file in files} == set(study.figure_names)
    assert {"performance_profile", "probability_of_improvement"} < set(study.figure_names)
    assert all(x.read_bytes().startswith(b"%PDF") and b"Type3" not in x.read_bytes() for x in files)
    files[0].write_bytes(b"mine")
    for ask, message in [
        (lambda: study.save_figures(tmp_path), "not written by offrl"),
        (lambda: study.figure("learning_curve"), "Did you mean 'learning_curves'"),
        (lambda: study.figure("scores", dataset="god"), "Did you mean 'good'"),
        (lambda: study.figure("learning_curves", dataset="good"), "shows every dataset"),
    ]:
        with pytest.raises(OffrlError, match=message):
            ask()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="there is no LaTeX here")
def test_the_table_compiles_whatever_the_names(study, tmp_path):
    odd = r"[*] β=5% λ_1 ≥ é ð 中 \input{x} $^~#& <b> --"
    renamed = [
        replace(run, method=odd + run.method, dataset=odd + run.dataset)
        for run in study.comparison.runs
    ]
    comparison = replace(study.comparison, runs=renamed)
    table = tables.as_latex(comparison, tables.rows(comparison, verdicts_of(comparison)))
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{study.latex()}"
        rf"\par {study.select(['ours learning_rate=0.03', 'bc']).latex(compact=True)}"
        rf"\par {table}\end{{document}}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    compiled = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert compiled.returncode == 0, compiled.stdout.decode(errors="replace")[-1000:]


def test_tuning_chooses_on_other_seeds_and_the_report_states_its_budget(tmp_path, monkeypatch):
    tank_file, reads = write_hdf5(tmp_path / "good.hdf5", tank_arrays(good_share=1.0)), []

    def read_once(base, name):
        reads.append(name)
        data = offrl.load_dataset(name)
        tank_file.unlink()  # so that no worker can read it either
        return data

    monkeypatch.setattr("offrl.study.grid.load_from", read_once)
    asked = COMMON | {
        "algorithms": ["bc", "tuned"],
        "datasets": tank_file,
        "data_fractions": [0.2, 1],
        "settings": {"bc": TINY["bc"], "tuned": TINY["bc"] | {"algorithm": "bc"}},
        "tuning": {"seeds": 1, "search": {"tuned": {"learning_rate": [1e-7, 1e-2, 1e30]}}},
    }
    study = offrl.run_study(asked, tmp_path, workers=1)
    runs = study.runs.filter(algorithm="tuned")
    assert runs.select("learning_rate", "seed", "data_fraction", "data_steps").rows() == [
        (1e-2, seed, *amount) for amount in ((0.2, 600), (1, 3000)) for seed in (0, 1)
    ]
    assert "tuned 3 trials in 6 runs; the others none" in (tmp_path / "results.tex").read_text()
    assert "with seeds 1000" in (tmp_path / "report.html").read_text()
    assert study.figure("performance_profile").axes[0].get_title("left") == "good 100%"
    assert study.select(["tuned"]).runs["learning_rate"].to_list() == [1e-2] * 4
    assert reads == [str(tank_file)]
    assert "data_amount" in study.figure_names
    assert offrl.write_report(tmp_path).runs.equals(study.runs)
    assert set(offrl.write_report(tmp_path / "tuning").runs["seed"]) == {1000}


def test_a_search_of_ranges_closes_in_on_the_best_and_repeats_itself(monkeypatch, tmp_path):
    space = {
        "learning_rate": {"low": 1e-6, "high": 1, "log": True},
        "batch_size": {"low": 8, "high": 9},
    }
    asked = {
        "algorithms": "bc",
        "datasets": tank(),
        "tuning": {"trials": 30, "search": {"bc": space}},
    }
    grid = Grid.of(study_from(COMMON | asked), tmp_path, None)
    monkeypatch.setattr(
        tuning, "_result", lambda settings: -abs(np.log10(settings["learning_rate"]) + 2)
    )

    def searched():
        (search,) = tuning.searches_of(grid)
        while trials := search.ask():
            search.tried += [(each, each) for each in trials]
        return [each for each, _ in search.tried]

    tried = searched()
    assert len(tried) == 30 and tried == searched()
    assert {each["batch_size"] for each in tried} == {8, 9}
    misses = [-tuning._result(each) for each in tried]
    assert min(misses) < 0.2 and np.median(misses[20:]) < np.median(misses[:10])


def test_a_changed_setting_is_trained_beside_the_old_runs(tmp_path):
    asked, found = COMMON | {"algorithms": "bc", "datasets": tank(), "seeds": 1}, []
    for rate in (1e-6, 3e-2, 1e-6):
        settings = {"bc": TINY["bc"] | {"learning_rate": rate}}
        found.append(offrl.run_study(asked | {"settings": settings}, tmp_path).runs)
    assert found[0].equals(found[2]) and not found[0]["value"].equals(found[1]["value"])
    assert offrl.write_report(tmp_path).runs["learning_rate"].to_list() == [1e-6, 3e-2]


def test_variants_with_like_names_have_trials_of_their_own(tmp_path):
    names, search = ["bc", "BC*"], {"steps": [1, 2]}
    asked = {"algorithms": names, "datasets": tank(), "settings": {"BC*": {"algorithm": "bc"}}}
    asked["tuning"] = {"search": dict.fromkeys(names, search)}
    grid, wanted = Grid.of(study_from(COMMON | asked), tmp_path, None), []
    with pytest.raises(OffrlError, match="Every trial of bc had a run that failed"):
        tuning.tuned(grid, tuning.searches_of(grid), tmp_path, lambda x: wanted.extend(x) or x)
    assert len(wanted) == 2 * 2 * 2


def test_a_method_in_a_script_keeps_its_traceback_in_a_worker(tmp_path, caplog):
    class Faulty(kit.Algorithm):
        def init(self, key, spec):
            return BC().init(key, spec)

        def update(self, state, batch, key):
            return state, {}["typo"]

    asked = COMMON | {"algorithms": [Faulty], "datasets": [tank()], "seeds": 1}
    assert offrl.run_study(asked, tmp_path).runs["error"].to_list() == ["KeyError: 'typo'"]
    for text in (caplog.text, next(tmp_path.rglob("traceback.txt")).read_text()):
        assert "test_from_python.py" in text and 'return state, {}["typo"]' in text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"algorithms": ["bc", "ours"]}, "Unknown algorithm 'ours'"),
        ({"algorithms": [BC()]}, "subclass of offrl.kit.Algorithm"),
        ({"settings": {"bc": {"algorithm": "iql"}}}, "a variant needs another"),
        ({"datasets": [tank(), tank(noise=3)]}, "'tank' is listed twice. Give them names"),
        (
            {
                "algorithms": ["a", "b"],
                "settings": {
                    x: {"algorithm": type("Twin", (BC,), {"__module__": "x"})} for x in "ab"
                },
            },
            "Two different classes are called Twin",
        ),
        ({"datasets": [np.ones(3)]}, "datasets"),
        ({"rewards": [lambda x: 1, lambda x: 2]}, "'custom' is listed twice"),
        ({"rewards": {"dense": doubled}}, "not a scheme's"),
        ({"per_dataset": {"tnk": {}}}, "Did you mean 'tank'"),
        ({"per_dataset": {"tank": {"setings": {}}}}, "Did you mean 'settings'"),
        ({"per_dataset": {"tank": {"settings": {"bc": {"steps": [1, 2]}}}}}, "several values"),
        ({"data_fractions": [50]}, "less than or equal to 1"),
        ({"tuning": {"seeds": [1], "search": {"bc": {"steps": [1, 2]}}}}, "Seed 1 would both"),
        ({"tuning": {"search": {"bc": {"steps": {"low": 1, "high": 9}}}}}, "how many `trials`"),
        ({"tuning": {"search": {"bc": {"learning_rate": [1, -1]}}}}, "learning_rate = -1"),
        ({"env": None, "tuning": {"search": {"bc": {"steps": [1, 2]}}}}, "needs an environment"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(change, message, tmp_path):
    with pytest.raises(OffrlError, match=message):
        asked = COMMON | {"algorithms": ["bc"], "datasets": [tank()]} | change
        offrl.run_study(asked, tmp_path / "out")
    assert not (tmp_path / "out").exists()
