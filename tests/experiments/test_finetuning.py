import shutil

import gymnasium as gym
import jax
import numpy as np
import pytest
from toys import TINY, Tank, tank_arrays, write_hdf5

import offrl
from offrl.algorithms import configure
from offrl.data.dataset import Episode
from offrl.data.episode_replay import EpisodeReplay, replay_buffer
from offrl.experiments import online_sequences
from offrl.experiments.online_values import Mixed
from offrl.runs.folder import RunFolder
from offrl.study.results import read_comparison
from offrl.training import trainer

PLAN = {
    "episodes_per_round": 8,
    "updates_per_round": 50,
    "replay_episodes": 24,
    "learning_rate": 2e-3,
}


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    """Trained on poor logs only, which keep the tank 80 too full."""
    folder = tmp_path_factory.mktemp("offline")
    data = write_hdf5(folder / "poor.hdf5", tank_arrays(good_share=0.0, noise=25.0))
    offrl.train("odc", data, out=folder / "run", env="Tank-v0", steps=1000, settings=TINY["odc"])
    return folder / "run"


def test_finetuning_beats_the_offline_policy_and_draws_its_curve(offline, tmp_path):
    before = {path: path.read_bytes() for path in offline.iterdir()}
    offrl.finetune(offline, tmp_path / "tuned", steps=8000, settings=PLAN)
    tuned = RunFolder(tmp_path / "tuned")
    assert tuned.result()["return_mean"] > RunFolder(offline).result()["return_mean"] + 200
    assert [line["env_steps"] for line in tuned.metrics()][::8] == [0, 8000]
    assert b"<svg" in (tuned.path / "curve.svg").read_bytes()
    assert offrl.evaluate(offrl.load_policy(tuned.path)).returns == tuned.result()["returns"]
    assert before == {path: path.read_bytes() for path in offline.iterdir()}
    shutil.copytree(offline, tmp_path / "offline")
    assert sorted(read_comparison(tmp_path).methods) == ["odc", "odc finetuned"]


def test_finetuning_resumes_to_the_same_bits(offline, tmp_path, monkeypatch):
    offrl.finetune(offline, tmp_path / "unbroken", steps=800, settings=PLAN)
    write = trainer.write_arrays

    def write_then_stop(path, arrays, described):
        write(path, arrays, described)
        if described["rounds"] == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(trainer, "checkpoint_interval", lambda seconds, runs: 0)
    monkeypatch.setattr(trainer, "write_arrays", write_then_stop)
    with pytest.raises(KeyboardInterrupt):
        offrl.finetune(offline, tmp_path / "broken", steps=800, settings=PLAN)
    offrl.finetune(offline, tmp_path / "broken", steps=800, settings=PLAN)
    for name in ("policy.safetensors", "metrics.jsonl"):
        assert (tmp_path / "broken" / name).read_bytes() == (
            tmp_path / "unbroken" / name
        ).read_bytes()


def test_the_replay_drops_its_oldest_and_labels_steps_with_what_they_earned():
    def episode(*rewards):
        column = np.ones((len(rewards), 1))
        return Episode(column, 0 * column, np.array(rewards, float), False, True)

    replay = EpisodeReplay([episode(100), episode(4, 4)]).adding([episode(2, 0, 5)], capacity=2)
    data = EpisodeReplay.stored(replay.arrays()).data
    buffer = replay_buffer(data, 2 * data.rewards, np.ones(5, bool), rows=20, horizon=10)
    windows = buffer.windows(100, 1, key=jax.random.key(0))
    labels = zip(
        windows.timesteps[:, 0].tolist(), windows.returns_to_go[:, 0].tolist(), strict=True
    )
    assert set(labels) == {(0, 16), (1, 8), (0, 14), (1, 10), (2, 10)}


def test_mistakes_are_refused_before_anything_is_written(offline, tank_file, tmp_path):
    offrl.train("bc", tank_file, out=tmp_path / "bc", steps=1, settings=TINY["bc"])
    for run, out, options, message in [
        (tmp_path / "bc", "new", {}, "Train odt or odc"),
        (offline, "new", {"data": tank_file}, "other data"),
        (offline, "new", {"settings": {"ambiton": 3}}, "Did you mean 'ambition'"),
        (offline, offline, {}, "holds another run"),
    ]:
        with pytest.raises(offrl.OffrlError, match=message):
            offrl.finetune(run, tmp_path / out, **options)
    assert not (tmp_path / "new").exists()


def test_held_out_episodes_stay_out_of_the_replay(offline):
    policy, data = offrl.load_policy(offline), offrl.load_dataset(offline.parent / "poor.hdf5")
    held = RunFolder(offline).result()["held_out_episodes"]
    replayed = [
        each.rewards.sum() for each in online_sequences._offline_episodes(policy, data).episodes
    ]
    assert len(held) == 30
    np.testing.assert_allclose(replayed, np.sort(data.returns[policy.has_seen(data)]))


def test_a_policy_goes_on_as_long_as_the_episodes_that_it_learned_from(offline, tmp_path):
    gym.register("LongTank-v0", Tank, max_episode_steps=30)
    policy = offrl.finetune(offline, tmp_path, env="LongTank-v0", steps=240, settings=PLAN)
    episode, lacking = policy.start(target_return=-100), []
    for _ in range(31):
        episode.act([5000, 7], -1.0)
        lacking.append(episode.return_to_go)
    assert lacking == [*range(-100, -70), -100]


@pytest.fixture(scope="module", params=["iql", "cal-ql"])
def value_run(request, offline, tmp_path_factory):
    out, settings = tmp_path_factory.mktemp("value"), TINY[request.param] | {"discount": 0.9}
    data = offline.parent / "poor.hdf5"
    offrl.train(request.param, data, out=out, env="Tank-v0", steps=300, settings=settings)
    return out, data


def test_a_value_learner_gains_online_and_resumes_to_the_same_bits(
    value_run, tmp_path, monkeypatch
):
    (run, data), write = value_run, trainer.write_arrays
    options = {"data": data, "steps": 4000, "settings": {"episodes_per_round": 20}}

    def write_and_copy(path, arrays, progress):
        write(path, arrays, progress)
        if progress["rounds"] == 8:
            shutil.copytree(path.parent, tmp_path / "broken")

    with monkeypatch.context() as patch:
        patch.setattr(trainer, "checkpoint_interval", lambda seconds, runs: 0)
        patch.setattr(trainer, "write_arrays", write_and_copy)
        policy = offrl.finetune(run, tmp_path / "tuned", **options)
    tuned = RunFolder(tmp_path / "tuned")
    assert tuned.result()["return_mean"] > RunFolder(run).result()["return_mean"] + 200
    assert policy.q_values([[5000, 7]]) != offrl.load_policy(run).q_values([[5000, 7]])
    offrl.finetune(run, tmp_path / "broken", **options)
    assert (
        tmp_path / "broken" / "policy.safetensors"
    ).read_bytes() == tuned.policy_file.read_bytes()


def test_a_batch_has_its_share_of_new_steps():
    def buffer(reward):
        column = np.ones((3, 1))
        data = EpisodeReplay([Episode(column, column, np.full(3, reward), True, False)]).data
        return replay_buffer(data, data.rewards, np.ones(3, bool), rows=10, horizon=3)

    mixed = Mixed(method=configure("iql", settings={"batch_size": 8}), online_examples=2)
    for batch in mixed.sample((buffer(0.0), buffer(1.0)), jax.random.key(0)):
        assert batch.rewards.tolist() == [0] * 6 + [1] * 2
