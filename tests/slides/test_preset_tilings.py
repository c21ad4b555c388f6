"""A preset gets the tiles that it was made for, unless the study states others."""

import json

import h5py
import polars as pl
import pytest
import timm
from safetensors.torch import save_file

import milbench
from helpers import slide_cohort, write_study
from milbench.pipeline.preview import preview
from milbench.pipeline.terminal import Terminal
from milbench.slides.tiling import Tiling
from milbench.study.intake import Intake
from milbench.study.plan import make_plan

SMALL = {"depth": 1, "embed_dim": 12}
LUNIT = {"name": "lunit-dino-s16", "weights": "vit.safetensors", "args": SMALL, "alias": "lunit"}
KAIKO = LUNIT | {"name": "kaiko-s16", "alias": "kaiko"}


@pytest.fixture
def keys(tmp_path):
    model = timm.create_model("vit_small_patch16_224", num_classes=0, **SMALL)
    save_file(model.state_dict(), tmp_path / "vit.safetensors")
    return slide_cohort(tmp_path, count=4, side=700) | {"tiling": {}, "encoders": [KAIKO, LUNIT]}


@pytest.mark.parametrize(
    ("study", "dataset", "lunit", "expected"),
    [
        ({}, None, {}, [(256, 0.5), (224, 0.5)]),
        ({"min_tissue": 0.2}, {"crop": 0.9}, {}, [(256, 0.5), (224, 0.5)]),
        ({"size": 256}, None, {}, [(256, 0.5), (256, 0.5)]),
        ({"mpp": 1}, None, {}, [(256, 1), (224, 1)]),
        ({}, {"size": 128}, {}, [(128, 0.5), (128, 0.5)]),
        ({}, None, {"input_size": 320}, [(256, 0.5), (320, 0.5)]),
    ],
)
def test_what_the_study_states_outranks_the_preset(tmp_path, keys, study, dataset, lunit, expected):
    keys["datasets"]["cohort"]["tiling"] = dataset
    keys["datasets"]["few"] = {"of": "cohort", "max_tiles": 2}
    keys |= {"tiling": study, "encoders": [KAIKO, LUNIT | lunit]}
    found = [
        {(each.recipe.tiling.size, each.recipe.tiling.mpp) for each in features.slides.values()}
        for features in make_plan(write_study(tmp_path, **keys)).feature_sets
    ]
    assert found == [{each} for each in expected] * 2


def test_a_model_from_before_fat_was_kept_goes_on_without_it():
    reading = {"tiling": {"mpp": 0.5, "size": 256}, "mpp": None}
    intake = Intake.restored({"usual": reading, "types": {"core": reading}})
    assert intake.usual.tiling == intake.types["core"].tiling == Tiling(fat="drop")


@pytest.mark.usefixtures("without_ray")
def test_each_encoder_keeps_its_tiles_from_preview_to_export(tmp_path, keys, capsys):
    study, output = write_study(tmp_path, **keys), tmp_path / "out"
    preview(make_plan(study), Terminal())
    previewed = [line.replace("│", " ").split()[:2] for line in capsys.readouterr().out.split("\n")]
    milbench.run(study, quiet=True)
    slides = pl.read_csv(output / "slides.csv")
    milbench.export(output, tmp_path / "model", encoder="lunit", quiet=True)
    for encoder, model, size in (("kaiko", output, 256), ("lunit", tmp_path / "model", 224)):
        own, new = slides.filter(encoder=encoder), tmp_path / encoder
        assert [encoder, str(own["tiles"].sum())] in previewed
        slide = tmp_path / "slides" / "s0.svs"
        milbench.predict(model, slide, into=new, encoder=encoder, quiet=True)
        stored = [*(output / each for each in own["features"]), *new.rglob("*.h5")]
        assert len(stored) > len(own)
        for path in stored:
            with h5py.File(path) as file:
                assert file["coords"].attrs["patch_size_level0"] == size
    settings = json.loads((output / "manifest.json").read_text())["settings"]
    assert (settings["tiling.size"], settings["lunit.tiling.size"]) == ("256", "224")
