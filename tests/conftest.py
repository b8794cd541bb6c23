import functools
import os
from pathlib import Path

import pytest

# Set before torch or wandb is imported, and inherited by every process that a test starts.
os.environ |= {"OMP_NUM_THREADS": "1", "WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
# Only tests that ask for the public data may see it. It is kept under another name for pytest's own workers.
REAL_DATA = os.environ.setdefault("METALEARN_TEST_DATA", os.environ.pop("METALEARN_DATA", ""))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["METALEARN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny model of any type."""
    from tests.tiny import write_model

    @functools.cache
    def folder(model_type="xlm-roberta"):
        return write_model(tmp_path_factory.mktemp(model_type), model_type)

    return folder


@pytest.fixture
def base(tiny, tmp_path):
    """An experiment with no stages yet, on the tiny XLM-R and the synthetic sample."""
    from tests.helpers import base_settings

    return base_settings(tiny(), tmp_path / "runs")


@pytest.fixture
def real_data():
    if not REAL_DATA:
        pytest.skip("set METALEARN_DATA to a folder with the public data sets (see docs/data.md)")
    return Path(REAL_DATA)
