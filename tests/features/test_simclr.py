import json

import cv2
import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from milbench.errors import SlideError
from milbench.features import simclr
from milbench.features.distances import tile_distances
from milbench.features.embedding import Embedder
from milbench.features.encoder import IMAGENET_MEAN, IMAGENET_STD, TimmEncoder
from milbench.features.simclr import SimCLR, contrastive_loss, pretrain
from milbench.features.views import random_views
from milbench.features.weights import TimmSettings, named_encoder
from milbench.pipeline.workers import pretrainer
from milbench.runtime.work import Seat
from milbench.storage import Digests, OutputFolder


def untrained():
    torch.manual_seed(0)
    return TimmEncoder(
        architecture="test_resnet", args={}, mean=IMAGENET_MEAN, std=IMAGENET_STD, input_size=None
    )


def test_the_loss_matches_its_formula():
    z = torch.randn(6, 4)
    unit = z / z.norm(dim=1, keepdim=True)
    e = (unit @ unit.T / 0.5).exp()
    expected = sum(-(e[i, (i + 3) % 6] / (e[i].sum() - e[i, i])).log() for i in range(6)) / 6
    assert contrastive_loss(z, 0.5) == pytest.approx(expected.item(), abs=1e-5)


def test_views_change_colours_as_often_as_the_recipe_says():
    tiles = torch.tensor([200, 120, 160], dtype=torch.uint8).expand(2000, 16, 16, 3)
    colours = random_views(tiles, 16, 0.8, torch.manual_seed(0)).mean((2, 3))
    assert (colours.std(1) < 1e-5).float().mean() == pytest.approx(0.2, abs=0.04)
    unchanged = (colours - tiles[0, 0, 0] / 255).abs().amax(1) < 1e-4
    assert unchanged.float().mean() == pytest.approx(0.2 * 0.8, abs=0.03)


def test_an_interrupted_training_ends_where_an_unbroken_one_does(tmp_path, monkeypatch):
    tiles = np.random.default_rng(0).integers(256, size=(16, 32, 32, 3), dtype=np.uint8)
    settings = SimCLR(slides="training", epochs=3, batch_size=8, view_size=32)
    expected = pretrain(unbroken := untrained(), tiles, settings, 0, tmp_path / "a")
    steps = []

    def interrupted(*arguments):
        if len(steps) == 3:
            raise KeyboardInterrupt
        steps.append(1)
        return contrastive_loss(*arguments)

    monkeypatch.setattr(simclr, "contrastive_loss", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pretrain(untrained(), tiles, settings, 0, tmp_path / "b")
    steps[:] = [1] * 10
    resumed = untrained()
    assert pretrain(resumed, tiles, settings, 0, tmp_path / "b") == expected
    assert len(steps) == 10 + 4
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict())


@pytest.mark.slow
def test_a_short_run_on_real_tiles_beats_its_untrained_network(real_data, tmp_path):
    paths = sorted((real_data / "tiles").glob("*/*.jpg"))
    images = [cv2.imread(path, cv2.IMREAD_COLOR_RGB) for path in paths]
    tiles = np.stack(
        [cv2.resize(image, (48, 48), interpolation=cv2.INTER_AREA) for image in images]
    )
    labels = [path.parent.name for path in paths]
    patients = [path.name.partition("CRC-Prim-HE-")[2][:2] for path in paths]

    def probe(encoder):
        indices = np.arange(len(tiles)).repeat(2).reshape(-1, 2)
        batches = Embedder(encoder, 48, precision="float32").embed(
            lambda i, _, out: np.copyto(out, tiles[i]), indices
        )
        linear = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))
        return cross_val_score(
            linear, np.concatenate(list(batches)), labels, groups=patients, cv=GroupKFold(5)
        ).mean()

    settings = SimCLR(
        slides="training",
        epochs=12,
        batch_size=64,
        view_size=40,
        lr=3e-3,
        jitter=0.3,
        temperature=0.2,
    )
    (tmp_path / "checkpoint").write_bytes(b"damaged")
    losses = pretrain(trained := untrained(), tiles, settings, 0, tmp_path / "checkpoint")
    before, after = probe(untrained()), probe(trained)
    print(f"linear probe on unseen patients: {before:.3f} untrained, {after:.3f} after SimCLR")
    assert losses[-1] < losses[0]
    assert after > before + 0.03


def test_tile_distances_find_planted_structure():
    # Each tile is its class's direction, its slide's and its own, all at right angles.
    labels, axes = np.array([0, 0, 0, 1, 1, 1]), torch.eye(2 + 6 + 24)
    bags = [axes[labels[s]] + axes[2 + s] + axes[8 + 4 * s : 12 + 4 * s] for s in range(6)]
    found = tile_distances(bags, labels, ["a", "b"], seed=0)
    expected = {"different classes": 1, "any two slides": (3 + 2 * 2 / 3) / 5, "one slide": 1 / 3}
    expected |= {"two slides of a": 2 / 3, "two slides of b": 2 / 3}
    assert {name: values.mean() for name, values in found.items()} == pytest.approx(
        expected, abs=0.005
    )
    assert {len(values) for values in found.values()} == {10_000}


def test_a_damaged_slide_is_left_out_of_training_and_named(tmp_path, monkeypatch):
    def sample_tiles(path, *_):
        if path.name == "bad.svs":
            raise SlideError("damaged")
        return np.zeros((2, 32, 32, 3), np.uint8)

    monkeypatch.setattr(pretrainer, "sample_tiles", sample_tiles)
    monkeypatch.setattr(pretrainer, "prepare_process", lambda _: None)
    output, settings = OutputFolder(tmp_path), SimCLR(slides="training", epochs=1, view_size=32)
    spec = named_encoder("test_resnet", TimmSettings(simclr=settings), Digests(output, tmp_path))
    spec.export(output.encoder(spec.key))
    slides = [("a", tmp_path / "bad.svs"), ("b", tmp_path / "good.svs")]
    pretrainer.Pretrainer(output, Seat("here"))(pretrainer.PretrainJob("new", spec, slides, 0))
    assert output.encoder("new").exists()
    assert json.loads(output.encoder("new").with_suffix(".json").read_text())["damaged"] == [
        "bad.svs"
    ]
