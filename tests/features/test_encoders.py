"""Presets, pooling and transformers models, against their libraries' own outputs."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torchvision import transforms

import milbench
from milbench.errors import Refusal
from milbench.features import hub
from milbench.features.embedding import Embedder
from milbench.features.encoder import IMAGENET_MEAN, IMAGENET_STD
from milbench.features.presets import presets
from milbench.features.weights import EncoderSpec, TimmSettings, is_own_class, named_encoder
from milbench.slides.synthetic import paint_slide
from milbench.storage import Digests, OutputFolder

TILE = paint_slide(768, 0.5, True, np.random.default_rng(0))[256:512, 256:512]
PIXELS = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 16, "image_size": 32, "patch_size": 8}
PLAIN = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD, "input_size": 32}
# Millions of parameters, as published.
SIZES = {"uni": 303, "uni2-h": 681, "virchow2": 632, "prov-gigapath": 1130, "kaiko-l14": 304}
SIZES |= {"h-optimus-0": 1130, "h-optimus-1": 1130, "resnet50-truncated": 8.5}
SIZES |= {f"{name}{patch}": 21.7 for name in ("lunit-dino-s", "kaiko-s") for patch in (8, 16)}
SIZES |= {"kaiko-b8": 86, "kaiko-b16": 86}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def spec_of(tmp_path):
    def resolve(name, **settings):
        digests = Digests(OutputFolder(tmp_path), tmp_path)
        return named_encoder(name, TimmSettings(**settings), digests, tmp_path)

    return resolve


@pytest.fixture
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(hub.client.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub.client.constants, "HF_HUB_CACHE", str(tmp_path / "empty"))


def embed(encoder):
    def read(x, y, out):
        out[:] = TILE

    embedder = Embedder(encoder, 256, precision="float32")
    return torch.from_numpy(next(embedder.embed(read, np.zeros((1, 2), int))))


def rebuilt(spec, folder):
    """As another machine would: from plain options and the stored weights."""
    spec.export(folder / "stored.safetensors")
    component = replace(spec.component, options=json.loads(json.dumps(spec.component.options)))
    assert component == spec.component
    assert str(folder) not in str(component.options)
    return EncoderSpec(component, "", None).from_export(folder / "stored.safetensors")


def saved(folder, kind=transformers.ViTModel, shard="1GB", **config):
    model = kind(kind.config_class(**SMALL | config)).eval()
    model.save_pretrained(folder / "model", max_shard_size=shard)
    return model


def edit_config(folder, **changes):
    path = folder / "model" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", [name for name, each in presets().items() if each.architecture])
def test_a_preset_has_its_published_size_and_width(spec_of, offline, tmp_path, name):
    (tmp_path / "weights.bin").touch()
    spec = spec_of(name.upper(), weights=tmp_path / "weights.bin", args={})
    with torch.device("meta"):
        encoder = spec.component.build().eval()
    millions = sum(each.numel() for each in encoder.parameters()) / 1e6
    assert millions == pytest.approx(SIZES[name], rel=0.006)
    encoder.backbone.blocks = torch.nn.Identity()  # they keep the shape, and are slow on meta
    tiles = torch.empty(2, 3, encoder.input_size, encoder.input_size, device="meta")
    assert encoder(tiles).shape == (2, presets()[name].width)
    assert presets()[name].licence in spec.remarks[0]
    assert ("Gated" in spec.remarks[0]) == presets()[name].gated


def test_virchow2_joins_its_class_token_to_the_patches_without_registers(
    spec_of, offline, tmp_path
):
    small = {"depth": 1, "embed_dim": 160}
    layers = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
    card = {"reg_tokens": 4, "mlp_ratio": 5.3375, "init_values": 1.0, "global_pool": ""}
    model = timm.create_model("vit_huge_patch14_224", num_classes=0, **small, **layers, **card)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    tokens = model.eval()(tiles := torch.randn(1, 3, 224, 224))
    expected = {"class": tokens[:, 0], "mean": tokens[:, 5:].mean(1)}
    expected[None] = torch.cat(list(expected.values()), 1)
    keys = set()
    for pooling, features in expected.items():
        spec = spec_of("virchow2", weights=tmp_path, args=small, pooling=pooling)
        torch.testing.assert_close(spec.from_source()(tiles), features)
        keys.add(spec.key)
    assert len(keys) == 3


def test_gigapath_is_cropped_and_says_so(spec_of, offline, tmp_path):
    small = {"depth": 1, "embed_dim": 48, "init_values": 1.0}
    model = timm.create_model(
        "vit_giant_patch14_dinov2", img_size=224, patch_size=16, mlp_ratio=5.33334, **small
    )
    save_file(model.state_dict(), weights := tmp_path / "model.safetensors")
    card = transforms.Compose(
        [
            transforms.CenterCrop(224),
            transforms.ToTensor(),
            transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD),
        ]
    )
    spec = spec_of("prov-gigapath", weights=weights, args=small)
    expected = model.eval()(card(Image.fromarray(TILE))[None])
    torch.testing.assert_close(embed(rebuilt(spec, tmp_path)), expected, atol=1e-4, rtol=0)
    assert "87.5% of its side, so it sees 77%" in spec.remarks[-1]
    whole = spec_of("prov-gigapath", weights=weights, args=small, crop=1)
    assert (whole.from_source().input_size, len(whole.remarks)) == (224, 1)
    with pytest.raises(Refusal, match="fails on a tile"):
        spec_of("prov-gigapath", weights=weights, args=small, input_size=100).from_source()


def test_the_truncated_resnet_stops_after_its_third_stage(spec_of):
    model = timm.create_model("resnet50.tv_in1k", pretrained=True).eval()
    stages = torch.nn.Sequential(*list(model.children())[:7])
    encoder = spec_of("resnet50-truncated").from_source()
    torch.testing.assert_close(encoder(PIXELS), stages(PIXELS).mean((2, 3)))


@pytest.mark.parametrize(
    ("name", "args"), [("test_resnet", {}), ("swin_tiny_patch4_window7_224", {"depths": [1, 1]})]
)
def test_a_network_without_a_class_token_has_only_a_mean(spec_of, tmp_path, name, args):
    model = timm.create_model(name, num_classes=0, **args).eval()
    save_file(model.state_dict(), weights := tmp_path / "model.safetensors")
    encoder = spec_of(name, weights=weights, args=args, pooling="mean").from_source()
    torch.testing.assert_close(encoder(tiles := torch.randn(1, 3, 224, 224)), model(tiles))
    with pytest.raises(Refusal, match="no class token"):
        spec_of(name, weights=weights, args=args, pooling="class").from_source()


def test_dinov2_gives_transformers_own_features(spec_of, tmp_path, request):
    name = "facebook/dinov2-small"
    spec = spec_of(f"transformers:{name}")
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(TILE, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(name)(**pixels).pooler_output
    request.getfixturevalue("offline")
    torch.testing.assert_close(embed(rebuilt(spec, tmp_path)), expected, atol=1e-3, rtol=0)
    assert "87.5%" in spec.remarks[0]


@pytest.mark.parametrize(
    ("kind", "config", "registers"),
    [
        ("ViTModel", {}, 0),
        ("ViTForImageClassification", {}, 0),
        ("ViTMAEModel", {}, 0),
        ("Dinov2WithRegistersModel", {"num_register_tokens": 3}, 3),
    ],
)
def test_tokens_are_pooled_as_asked(spec_of, offline, tmp_path, kind, config, registers):
    model = saved(tmp_path, getattr(transformers, kind), shard="20KB", **config).base_model
    model.config.mask_ratio = 0.0
    tokens = model(PIXELS).last_hidden_state
    both = torch.cat([tokens[:, 0], tokens[:, 1 + registers :].mean(1)], 1)
    for pooling, expected in {None: tokens[:, 0], "class+mean": both}.items():
        encoder = spec_of("transformers:model", pooling=pooling, **PLAIN).from_source()
        torch.testing.assert_close(encoder(PIXELS), expected)


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_a_model_of_text_and_images_gives_its_vision_tower(spec_of, offline, tmp_path, family):
    kind = getattr(transformers, f"{family}Model")
    text = {name: size for name, size in SMALL.items() if name not in ("image_size", "patch_size")}
    model = kind(kind.config_class(vision_config=SMALL, text_config=text)).eval()
    model.save_pretrained(tmp_path / "model")
    encoder = rebuilt(spec_of("transformers:model", **PLAIN), tmp_path)
    torch.testing.assert_close(encoder(PIXELS), model.vision_model(PIXELS).pooler_output)


def test_a_convolutional_model_follows_its_processor(spec_of, offline, tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    model = transformers.ResNetForImageClassification(config).eval()
    model.save_pretrained(tmp_path / "model")
    with pytest.raises(Refusal, match=r"no preprocessor_config.*give `mean`"):
        spec_of("transformers:model")
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 224})
    processor.save_pretrained(tmp_path / "model")
    expected = model.resnet(**processor(TILE, return_tensors="pt")).pooler_output.flatten(1)
    for pooling in (None, "mean"):
        encoder = spec_of("transformers:model", pooling=pooling).from_source()
        torch.testing.assert_close(embed(encoder), expected, atol=1e-4, rtol=0)
    transformers.MobileViTImageProcessor().save_pretrained(tmp_path / "model")  # it gives BGR
    with pytest.raises(Refusal, match="cannot follow"):
        spec_of("transformers:model")


@pytest.mark.parametrize("name", ["phikon", "phikon-v2"])
def test_a_transformers_preset_takes_local_weights(spec_of, offline, tmp_path, name):
    kind = transformers.ViTModel if name == "phikon" else transformers.Dinov2Model
    model = saved(tmp_path, kind, image_size=224, patch_size=16)
    expected = model(tiles := torch.randn(1, 3, 224, 224)).last_hidden_state[:, 0]
    torch.save(load_file(tmp_path / "model/model.safetensors"), tmp_path / "model/tuned.bin")
    for weights in ("model", "model/tuned.bin"):
        encoder = spec_of(name, weights=tmp_path / weights).from_source()
        torch.testing.assert_close(encoder(tiles), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, r"does not fit.*Missing: \S*\.2\."),
        ({"num_hidden_layers": 1}, r"does not fit.*Not expected: \S*\.1\."),
        ({"intermediate_size": 8}, "does not fit"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, "never runs"),
        ({"backbone": "owner/other"}, "more than a plain vision network"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "more than a plain vision network"),
        ({"model_type": "bert"}, "not a model of images"),
        ({"model_type": "novel"}, "has no 'novel' model"),
    ],
)
def test_what_cannot_be_built_faithfully_is_refused(spec_of, offline, tmp_path, changes, message):
    saved(tmp_path, transformers.ViTForImageClassification)
    edit_config(tmp_path, **changes)
    with pytest.raises(Refusal, match=message):
        spec_of("transformers:model", **PLAIN).from_source()


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_a_config_cannot_ask_for_a_kernel(spec_of, offline, tmp_path, key):
    saved(tmp_path)
    edit_config(tmp_path, **{key: "kernels-community/flash-attn"})
    encoder = spec_of("transformers:model", args={key: "a/b"}, **PLAIN).from_source()
    assert encoder.backbone.config._attn_implementation == "sdpa"


def test_a_missing_extra_is_named(spec_of, tmp_path, monkeypatch):
    saved(tmp_path)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(Refusal, match="pip install transformers"):
        spec_of("transformers:model", **PLAIN).from_source()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("virchow-2", "Did you mean 'virchow2'"),
        ("owkin/phikon", "transformers:owkin/phikon"),
        ("transformers:./absent", "does not exist"),
    ],
)
def test_a_wrong_name_gets_a_hint(spec_of, offline, name, message):
    assert not is_own_class(name)
    with pytest.raises(Refusal, match=message):
        spec_of(name)


@pytest.mark.parametrize("stated", [{}, {"act_layer": "gelu"}])
def test_swiglu_has_silu_unless_told_otherwise(spec_of, offline, tmp_path, stated):
    small = {"img_size": 32, "depth": 1, "embed_dim": 24}
    activation = torch.nn.GELU if stated else torch.nn.SiLU
    layers = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": activation}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=0, **small, **layers).eval()
    for weight in model.blocks[0].mlp.parameters():
        weight.normal_()
    save_file(model.state_dict(), weights := tmp_path / "a.safetensors")
    args = small | {"mlp_layer": "SwiGLUPacked"} | stated
    encoder = spec_of("vit_tiny_patch16_224", weights=weights, args=args).from_source()
    torch.testing.assert_close(encoder(PIXELS), model(PIXELS))


def test_the_presets_are_listed():
    listed = dict(milbench.list(quiet=True).select("name", "summary").rows())
    assert presets().keys() <= listed.keys()
    assert "2560 wide. Licence: CC BY-NC-ND 4.0. Gated" in listed["virchow2"]
    assert "tiles of 224 px at 0.5 µm/px" in listed["virchow2"]
    assert all("Non-Commercial" in text for name, text in listed.items() if "kaiko" in name)
