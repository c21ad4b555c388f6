import os
import shutil

import pytest
import torch
from hypothesis import settings
from playwright.sync_api import sync_playwright

from helpers import REAL_DATA, in_process

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


SLOWEST = ("test_docs.py", "test_published.py", "test_cluster.py", "test_features_study.py")


def pytest_collection_modifyitems(items):
    """Slow files go first, so that no worker is left with one at the end."""
    items.sort(key=lambda item: item.path.name not in SLOWEST)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_flush_denormal(False)  # a worker in this process sets it, and Hypothesis objects


@pytest.fixture
def real_data():
    if not REAL_DATA.is_dir():
        pytest.skip("the public test data is not beside this checkout")
    return REAL_DATA


@pytest.fixture
def page():
    """A page in Chromium, which can reach this machine only."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("this needs chromium")
    local_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[local_only]).new_page()


@pytest.fixture
def without_ray():
    with in_process():
        yield
