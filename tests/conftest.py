import os

import pytest
import torch
from hypothesis import settings

from helpers import REAL_DATA

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def real_data():
    if not REAL_DATA.is_dir():
        pytest.skip("the public test data is not beside this checkout")
    return REAL_DATA
