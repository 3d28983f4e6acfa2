import os
from pathlib import Path

import pytest
from hypothesis import settings

# Set before JAX starts, and inherited by the commands that tests run.
os.environ["PJRT_NPROC"] = "1"
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
os.environ["PYTHONPATH"] = str(Path(__file__).parent)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
settings.load_profile("seeded")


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
