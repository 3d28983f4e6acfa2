import gc
import os
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest
from hypothesis import settings

# Set before JAX starts, and inherited by the commands that tests run.
os.environ["PJRT_NPROC"] = "1"
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["PYTHONPATH"] = str(Path(__file__).parent)
# Compiling is most of the tests' time. XLA aborts on a flag that it does not know.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=1"
if version("jaxlib").startswith("0.10."):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"
# Or else every command that a test runs would compile the source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
gc.set_threshold(
    100_000
)  # tracing makes so many objects that collecting took a quarter of its time
# Downloads go to loopback, whatever a test does.
os.environ["HF_ENDPOINT"] = os.environ["OFFRL_D4RL_SERVER"] = "http://127.0.0.1:9"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--every-task", action="store_true", help="train each method on each task")


def pytest_collection_modifyitems(items):
    """The longest file starts first, or one worker would be left to finish it alone."""
    items.sort(key=lambda item: item.path.name != "test_learning.py")


def pytest_configure(config):
    """All workers and commands share what they compile, for this run only."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name


@pytest.fixture(autouse=True)
def private_caches(tmp_path_factory, monkeypatch):
    """No test reads or fills the user's own caches."""
    for name in ("OFFRL_CACHE", "D4RL_DATASET_DIR", "MINARI_DATASETS_PATH"):
        monkeypatch.setenv(name, str(tmp_path_factory.mktemp(name.lower())))


@pytest.fixture(scope="session")
def samples():
    folder = Path(__file__).parents[2] / "shared" / "data" / "samples"
    if not folder.is_dir():
        pytest.skip("the third-party sample files are not here")
    return folder


@pytest.fixture(scope="session")
def tank_file(tmp_path_factory):
    from toys import tank_arrays, write_hdf5

    return write_hdf5(tmp_path_factory.mktemp("data") / "tank.hdf5", tank_arrays())
