"""`device: auto` takes a GPU only if it works, and says what it chose."""

import pytest
import torch

import milbench
from helpers import feature_cohort, in_process, unpublished, write_study
from milbench.runtime import cuda, local
from milbench.runtime.local import Local

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="this needs no GPU to be there")


@pytest.fixture
def listed_gpu(monkeypatch):
    """torch lists it, as it does a card that is too old, and then cannot compute on it."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(local, "try_gpu", cuda.try_gpu.__wrapped__)


def test_a_gpu_that_cannot_compute_is_passed_over(listed_gpu):
    runner = Local(announce=(said := []).append)
    assert runner.device() == runner.device() == "cpu"
    (line,) = said
    assert line.startswith("Using the CPU: ")
    assert cuda.NO_CUDA not in line
    with pytest.raises(milbench.Refusal, match="no GPU to use"):
        Local("cuda").device()


def test_a_prediction_keeps_off_the_gpu_if_its_study_did(tmp_path, monkeypatch):
    feature_cohort(tmp_path)
    with in_process(), unpublished():
        milbench.run(write_study(tmp_path, resources={"device": "cpu"}), quiet=True)
    given = tmp_path / "out", tmp_path / "features/000.0.npy"
    with pytest.raises(milbench.Refusal, match="no GPU to use"):
        milbench.predict(*given, device="cuda", quiet=True)
    monkeypatch.setattr(local, "try_gpu", lambda: pytest.fail("the GPU was touched"))
    assert milbench.predict(*given, quiet=True)["status"].to_list() == ["ok"]
