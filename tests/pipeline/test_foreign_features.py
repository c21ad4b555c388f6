import numpy as np
import pytest

import milbench
from helpers import unpublished, write_study


def cohort(folder, name, encoder):
    """Each encoder gives each feature an offset of its own."""
    offsets, rng = np.random.default_rng(encoder).normal(size=96), np.random.default_rng(len(name))
    (folder / name).mkdir()
    for number in range(10):
        np.save(folder / name / f"{name}{number}.npy", rng.normal(offsets, 1, (9, 96)))
    rows = (f"{name}{number},{name}-p{number},{number % 2}" for number in range(10))
    (folder / f"{name}.csv").write_text("\n".join(["slide_id,patient_id,label", *rows]))
    return {"labels": f"{name}.csv", "features": name}


@pytest.mark.parametrize("encoder", [0, 1], ids=["the same encoder", "another"])
def test_an_external_set_must_be_of_the_same_encoder(tmp_path, without_ray, encoder):
    datasets = {
        "own": cohort(tmp_path, "own", 0),
        "other": cohort(tmp_path, "other", encoder) | {"external_for": "own"},
    }
    study = write_study(tmp_path, datasets=datasets)
    if encoder:
        with pytest.raises(milbench.Refusal, match=r"other0.* are not like those of own"):
            milbench.run(study, quiet=True)
        assert not (tmp_path / "out/store/runs").exists()
    else:
        with unpublished():
            assert milbench.run(study, quiet=True)["status"].to_list() == ["ok"] * 4
