"""Each CUDA path against the CPU. On a bare machine: pytest --noconftest tests/test_gpu.py"""

from functools import partial

import numpy as np
import pytest
import torch

from milbench.augment import Augmentation
from milbench.augment.balancing import Balancing
from milbench.augment.base import Unchanged
from milbench.augment.chain import Chain
from milbench.augment.gan import Gan
from milbench.augment.generated import Generated
from milbench.augment.mixup import InterMixUp, IntraMixUp
from milbench.components import built_in
from milbench.features import simclr, speedup
from milbench.features.embedding import Embedder
from milbench.features.encoder import IMAGENET_MEAN, IMAGENET_STD, TimmEncoder
from milbench.models import Model
from milbench.models.abmil import ABMIL
from milbench.models.chowder import Chowder
from milbench.models.probe import Probe
from milbench.training import automatic, checkpoints
from milbench.training.data import Part
from milbench.training.loop import train
from milbench.training.predictor import Predictor
from milbench.training.settings import Training
from milbench.training.solving import ProbeRun
from planted import new_run, planted_part

torch.set_num_threads(1)  # parallel test workers would otherwise fight for every core
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="this needs a GPU")
MODELS = built_in(Model)
SMALL = partial(ABMIL, gated=True, width=16, attention_width=8)
TEST = planted_part(6, seed=99).slides


def on(device, part):
    return Part([slide.to(device) for slide in part.slides], part.targets)


def drawn(part):
    """With the planted tiles marked as tumour."""
    slides = [
        slide._replace(tumour=(torch.arange(slide.tiles) < 3) * target[1])
        for slide, target in zip(part.slides, part.targets, strict=True)
    ]
    return Part(slides, part.targets)


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_a_model_trained_on_the_card_predicts_the_same_on_the_cpu(model):
    parts = on("cuda", planted_part(12)), planted_part(6, seed=1)
    train([run := new_run(model, *parts, device="cuda", epochs=2, batch_size=2)])
    assert run.failure is None
    weights = run.weights()
    on_cpu = run.from_weights(model(12, 2), 12, weights).predict(TEST)
    torch.testing.assert_close(run.predict(TEST), on_cpu, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("model", [SMALL, MODELS["dsmil"], MODELS["mean"], Chowder], ids=str)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"batch_size": 4, "class_weights": True, "balanced_sampling": True, "optimizer": "sgd"},
        {"members": 3, "head": "sigmoid", "batch_size": 2},
        {"select_top": 4, "other_from": "non_tumour", "max_tiles": 3},
    ],
    ids=str,
)
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_training_on_the_card_matches_the_cpu(model, settings, home):
    found = []
    for device in ("cpu", "cuda"):
        place = home if device == "cuda" else device
        runs = [
            new_run(
                model,
                on(place, drawn(planted_part(10 + seed))),
                on(place, drawn(planted_part(4, seed=7))),
                seed=seed,
                device=device,
                epochs=3,
                **settings,
            )
            for seed in range(3)
        ]
        train(runs)
        found.append([(run.history, run.predict(TEST).members) for run in runs])
    torch.testing.assert_close(*found, atol=1e-3, rtol=0)


AUGMENTATIONS = [
    kind for kind in built_in(Augmentation).values() if kind not in (Chain, Generated, Balancing)
] + [
    partial(Generated, gan=Gan(size=8, width=32, epochs=1)),
    partial(Balancing, versions=2),
    partial(IntraMixUp, pairing="spatial", kind="multilinear"),
    partial(InterMixUp, pairing="similar", pairs="any"),
]


@pytest.mark.parametrize("augmentation", AUGMENTATIONS, ids=str)
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_every_augmentation_lets_a_model_learn_on_the_card(augmentation, home):
    part = on(home, planted_part(16))
    model = partial(SMALL, dropout=0.1)
    train([run := new_run(model, part, None, augmentation(), device="cuda", epochs=8, lr=0.01)])
    assert run.history["train_loss"][-1] < run.history["train_loss"][0]


@pytest.mark.parametrize("model", [partial(SMALL, dropout=0.2), MODELS["clam_sb"]], ids=str)
@pytest.mark.parametrize("long", [False, True])
def test_a_checkpoint_on_the_card_changes_nothing(model, long, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_CHECKPOINTS", 0)

    def trained(epochs, folder=None):
        part = long_bags(8) if long else planted_part(8)
        runs = [new_run(model, part, seed=s, device="cuda", epochs=4) for s in (0, 1)]
        for run in runs:
            run.finish_epoch = partial(stop_after, run, run.finish_epoch, epochs)
        train(runs, checkpoints=folder)
        return [run.predict(part.slides[:3]) for run in runs]

    def stop_after(run, finish, epochs, losses):
        if len(run.history["train_loss"]) == epochs:
            raise KeyboardInterrupt
        finish(losses)

    with pytest.raises(KeyboardInterrupt):
        trained(2, tmp_path)
    torch.testing.assert_close(trained(9, tmp_path), trained(9), atol=1e-5, rtol=0)


def long_bags(count, seed=0):
    """In 16 bits, with a signal in a twentieth of the tiles. One bag is too short to be padded."""
    part = planted_part(count, seed, width=24, tiles=(1500, 4000))
    for at, slide in enumerate(part.slides):
        slide.features[: slide.tiles // 20, ::3] += 2 * (at % 2)
        tiles = 5 if at == 0 else None
        part.slides[at] = slide._replace(features=slide.features[:tiles].half() + 3, coords=None)
    return part


LONG = [partial(ABMIL, gated=True, width=20, attention_width=9)]
LONG += [partial(MODELS[name], dropout=0, subtyping=True) for name in ("clam_sb", "clam_mb")]


@pytest.mark.parametrize("model", LONG, ids=str)
@pytest.mark.parametrize("home", ["cpu", "cuda"])
@pytest.mark.parametrize("settings", [{}, {"class_weights": True, "standardize": False}], ids=str)
def test_long_bags_train_in_bfloat16_as_they_do_in_float32(model, home, settings):
    found = []
    for precision in ("auto", "float32"):
        part = on(home, long_bags(13))
        augmentation = InterMixUp(pairs="any", beta=0.5)
        own = {"epochs": 2, "precision": precision} | settings
        train([run := new_run(model, part, None, augmentation, device="cuda", **own)])
        assert run.precision == ("bfloat16" if precision == "auto" else "float32")
        found.append((run.history, run.predict(long_bags(4, seed=1).slides).members))
    torch.testing.assert_close(*found, atol=0.01, rtol=0)


def encoder(name, size=None):
    torch.manual_seed(0)
    colours = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}
    return TimmEncoder(architecture=name, args={}, input_size=size, **colours).eval()


@pytest.mark.parametrize(("name", "size"), [("resnet18", None), ("vit_small_patch16_224", 224)])
def test_features_from_the_card_match_the_cpu(name, size):
    image = torch.cat(list(speedup.probe_tiles(512))).numpy()
    coords = np.array([(7 * i % 256, 11 * i) for i in range(150)])

    def embed(device, precision, count):
        def read(x, y, out):
            out[:] = image[y : y + 256, x : x + 256]

        embedder = Embedder(encoder(name, size), 256, device, 4, precision)
        features = np.concatenate(list(embedder.embed(read, coords[:count])))
        return torch.from_numpy(features), embedder.precision

    exact, (fast, precision) = embed("cuda", "float32", 150)[0], embed("cuda", "auto", 150)
    torch.testing.assert_close(exact[:12], embed("cpu", "float32", 12)[0], atol=1e-3, rtol=1e-3)
    assert precision == "float16"
    assert torch.cosine_similarity(fast, exact).min() > 0.999


def test_simclr_learns_on_the_card(tmp_path):
    tiles = speedup.probe_tiles(256).unfold(1, 64, 64).unfold(2, 64, 64).flatten(0, 2)
    settings = simclr.SimCLR(slides="training", epochs=15, batch_size=32, view_size=32, jitter=0.2)
    pixels = tiles.permute(0, 2, 3, 1).numpy()
    losses = simclr.pretrain(encoder("resnet18"), pixels, settings, 0, tmp_path / "state", "cuda")
    assert losses[-1] < losses[0] - 0.1


@pytest.mark.parametrize(
    ("model", "bags"),
    [(Probe, planted_part), (MODELS["mean"], planted_part), (LONG[0], long_bags)],
    ids=["probe", "stacked", "replayed"],
)
def test_milbench_decides_the_same_length_on_the_card(model, bags, monkeypatch):
    for name in ("FEWEST_BAGS", "LEAST_PATIENCE", "USUAL_BAGS", "MOST_BAGS"):
        monkeypatch.setattr(automatic, name, 60)
    monkeypatch.setattr(automatic, "MOST_EPOCHS", 1)
    kind, found = ProbeRun if model is Probe else automatic.AutomaticRun, []
    for device in ("cpu", "cuda"):
        train([run := kind(model, Unchanged(), Training(), bags(20), device=device)])
        stored = Predictor.from_weights(
            run.model, run.train.slides[0].features.shape[1], run.weights(), device
        )
        found.append((run.kept_epoch, stored.predict(bags(4, seed=1).slides).members))
    torch.testing.assert_close(*found, atol=0.03, rtol=0)
