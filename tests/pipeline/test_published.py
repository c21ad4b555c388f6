"""The study files in configs/, with only their paths and sizes changed."""

import json
import shutil

import h5py
import numpy as np
import polars as pl
import pytest
from ruamel.yaml import YAML

import milbench
from helpers import REPOSITORY, slide_cohort, write_study
from milbench.runtime.jobs import Server
from milbench.runtime.tracking import MlflowClient, sqlite_uri
from milbench.slides.synthetic import paint_slide, write_slide
from milbench.study.plan import make_plan


def small_mixup_study(folder):
    study = YAML(typ="safe").load(REPOSITORY / "configs" / "mixup_mil.yaml")
    rng = np.random.default_rng(0)
    for name, count, mpp in (
        ("frozen", 4, 0.345),
        ("paraffin", 4, 0.345),
        ("camelyon", 8, 0.5),
        ("other", 2, 0.5),
    ):
        (folder / name).mkdir()
        rows = ["slide_id,patient_id,label"]
        for number in range(count):
            write_slide(
                folder / name / f"{name}{number}.svs", paint_slide(384, mpp, number % 2, rng), mpp
            )
            rows.append(f"{name}{number},p{number},{number % 2}")
        (folder / f"{name}.csv").write_text("\n".join(rows))
        if dataset := study["datasets"].get(name):
            dataset.update(labels=f"{name}.csv", slides=name)
            dataset["tiling"]["random"] = 6
    for name, size in (("T64", 3), ("T32", 2), ("T16", 1)):
        study["datasets"][f"camelyon-{name}"]["max_train_per_class"] = size
    study["datasets"]["camelyon-P512"]["max_tiles"] = 3
    study["encoders"][1]["simclr"].update(
        slides="other", epochs=1, batch_size=4, view_size=64, tiles_per_slide=4
    )
    study["output"], study["tiling"]["size"] = "out", 64
    study["splits"]["repeats"], study["training"]["epochs"] = 2, 1
    (folder / "study.yaml").write_text(json.dumps(study))
    return folder / "study.yaml"


def test_the_mixup_mil_study(tmp_path, capsys):
    study, out = small_mixup_study(tmp_path), tmp_path / "out"
    milbench.check(study)
    assert "4 slides are embedded 2 times, 8 in all" in capsys.readouterr().out
    whole = json.loads(study.read_text())
    study.write_text(json.dumps(whole | {"augmentations": whole["augmentations"][::4]}))
    runs = milbench.run(study, quiet=True)
    assert runs["status"].to_list() == ["ok"] * (10 * 2 * 2 * 2 * 2)
    assert runs.n_unique(["dataset", "stain"]) == 10

    slides = pl.read_csv(out / "slides.csv", infer_schema_length=None)
    own = slides.filter(
        pl.col("dataset").is_in(["frozen", "paraffin", "camelyon", "camelyon-P512"])
    )
    assert set(slides["features"]) == set(own["features"])  # the other variants embed nothing
    assert set(slides.filter(dataset="camelyon-P512")["tiles"]) == {3}
    same_slide = [
        h5py.File(out / f) for f in slides.filter(dataset="frozen", slide_id="frozen0")["features"]
    ]
    assert len({file["coords"][()].tobytes() for file in same_slide}) == 1
    assert len({file["features"][()].tobytes() for file in same_slide}) >= 4
    report = (out / "report.html").read_text()
    assert "Training size in camelyon" in report
    assert "Distances between tiles" in report


def test_what_is_fitted_on_a_split_sees_none_of_its_test_slides(tmp_path, monkeypatch, without_ray):
    keys = slide_cohort(tmp_path, count=4, side=384)
    simclr = {
        "slides": "training",
        "epochs": 1,
        "batch_size": 4,
        "view_size": 32,
        "tiles_per_slide": 4,
    }
    keys |= {
        "encoders": [{"name": "test_resnet", "simclr": simclr}],
        "splits": {"scheme": "holdout"},
    }
    study = write_study(tmp_path, **keys, stains=[{"name": "macenko", "reference": "training"}])
    first = milbench.embed(study, quiet=True)
    with monkeypatch.context() as patch:
        patch.setattr(Server, "__call__", lambda *_: pytest.fail("a job was run"))
        assert milbench.embed(study, quiet=True).equals(first)

    parts = make_plan(study).datasets["cohort"].splits["holdout-0"]
    tested = next(slide for slide, part in parts.items() if part == "test")
    rescanned = paint_slide(384, 0.5, True, np.random.default_rng(9))
    write_slide(tmp_path / "slides" / f"{tested}.svs", rescanned, 0.5)
    second = milbench.embed(study, quiet=True)
    assert first.filter(first["features"] != second["features"])["slide_id"].to_list() == [tested]


def test_simclr_is_refused_slides_of_tested_patients(tmp_path):
    keys = slide_cohort(tmp_path, count=4, side=384)
    (tmp_path / "more").mkdir()
    shutil.copy(tmp_path / "slides" / "s0.svs", tmp_path / "more" / "P2_second.svs")
    keys["encoders"] = [{"name": "test_resnet", "simclr": {"slides": "more"}}]
    with pytest.raises(milbench.Refusal, match=r"must not see .* P2_second"):
        milbench.check(write_study(tmp_path, **keys))


@pytest.mark.slow
def test_the_bright_study(tmp_path, without_ray):
    study = YAML(typ="safe").load(REPOSITORY / "configs" / "bright.yaml")
    subtypes = ["PB", "UDH", "ADH", "FEA", "DCIS", "IC"]
    labels = [*subtypes, "PB", "N", *subtypes, "PB", "IC"]
    parts = ["Training"] * 8 + ["Testing"] * 6 + ["Validation"] * 2
    columns = {
        "WSI Filename": [f"s{n}" for n in range(16)],
        "Patient Id": range(16),
        "WSI label": labels,
        "Set": parts,
    }
    pl.DataFrame(columns).write_excel(tmp_path / "labels.xlsx")
    for number in range(16):
        image = paint_slide(256, 0.5, number % 2, np.random.default_rng(number))
        write_slide(tmp_path / f"s{number}.svs", image, 4)
    for dataset in study["datasets"].values():
        dataset.update(labels="labels.xlsx", slides=".")
    for arm in study["augmentations"]:
        arm.get("gan", {}).update(size=8, width=32, epochs=2)
    study["output"], study["tiling"]["size"], study["training"]["epochs"] = "out", 64, 1
    (tmp_path / "study.yaml").write_text(json.dumps(study))

    runs = milbench.run(tmp_path / "study.yaml", quiet=True)
    assert runs.select("status", "n_train", "n_val", "n_test").rows() == [("ok", 7, 2, 6)] * 10
    assert len(list(tmp_path.glob("out/store/gans/*"))) == 2 * 2  # two arms share the cGAN
    counts = pl.read_csv(tmp_path / "out" / "tables" / "three-classes-balancing.csv")
    assert counts.filter(augmentation="transforms + cGAN")["bags"].to_list() == [40] * 3
    assert "class fidelity" in (tmp_path / "out" / "report.html").read_text()
    client = MlflowClient(sqlite_uri(tmp_path / "out" / "mlflow.db"))
    gans = client.search_runs(["1"], "run_name LIKE 'GAN of %'")
    assert [len(client.get_metric_history(run.info.run_id, "generator_loss")) for run in gans] == [
        2
    ] * 6
