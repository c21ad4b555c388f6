"""Vision models of the transformers library, built from its own code and nobody else's."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from milbench.errors import Refusal, describe
from milbench.features.encoder import LibraryEncoder, refuse_misfit
from milbench.features.old_torch_files import loadable
from milbench.options import parameters_of

OWN_CLASS = "Wrap it in an Encoder class of your own."
BY_HAND = "To do without it, give `mean`, `std` and `input_size`."
BILINEAR = 2  # Pillow's number for it


class TransformersEncoder(LibraryEncoder):
    """The network that `config` describes, or its vision tower, without any head."""

    name = "transformers"

    def __init__(self, *, config: dict[str, Any], **recipe: Any) -> None:
        super().__init__(**recipe)
        self.backbone = _build(network_config(config))
        # ViT's dense pooler is untrained in nearly every checkpoint, and absent from most.
        self._drops_pooler = hasattr(getattr(self.backbone, "pooler", None), "dense")
        if self._drops_pooler:
            self.backbone.pooler = None
        self.check_pooling()
        any_size = "interpolate_pos_encoding"
        takes = parameters_of(self.backbone.forward)
        self._arguments = {any_size: True} if any_size in takes else {}
        self._class_first = self.has_class_token

    def encode(self, pixels: Tensor) -> Tensor:
        output = self.backbone(pixel_values=pixels, return_dict=True, **self._arguments)
        if not self.pooling and output.get("pooler_output") is not None:
            return output.pooler_output.flatten(1)
        tokens = output.last_hidden_state
        if tokens.ndim == 4:
            return self.pool(tokens.flatten(2).mT, 0)
        if not self._class_first:
            return self.pool(tokens, 0)
        if not self.pooling:
            return tokens[:, 0]
        patches = (pixels.shape[-1] // self.backbone.config.patch_size) ** 2
        return self.pool(tokens, tokens.shape[1] - patches)

    def load_weights(self, checkpoint: Path) -> None:
        """transformers knows each layout's names, but fills what is missing with random values."""
        from transformers.modeling_utils import load_state_dict

        state: dict[str, Tensor] = {}
        for shard in shards_of(checkpoint):
            with loadable(shard) as file:
                state |= load_state_dict(file, weights_only=True)
        with _quiet():
            loaded, report = type(self.backbone).from_pretrained(
                None,
                config=self.backbone.config,
                state_dict=state,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,  # to be named below
                output_loading_info=True,
            )
        prefix = f"{loaded.base_model_prefix}."
        misshapen = [key for key, *_ in report["mismatched_keys"]]
        unexpected = [key.removeprefix(prefix) for key in report["unexpected_keys"]]
        # A mask token serves pretraining alone.
        unexpected = [key for key in unexpected if not key.endswith("mask_token")]
        refuse_misfit(
            checkpoint,
            self.within_backbone(sorted([*report["missing_keys"], *misshapen])),
            self.within_backbone(sorted(unexpected)),
        )
        if self._drops_pooler:
            loaded.pooler = None
        self.backbone.load_state_dict(loaded.state_dict())


def network_config(stored: dict[str, Any]) -> dict[str, Any]:
    """What of a config.json shapes the vision network. Nothing left in it can fetch code."""
    if "auto_map" in stored:
        raise Refusal(f"it needs code from its repository, which milbench never runs. {OWN_CLASS}")
    if "model_type" not in stored or stored["model_type"] == "timm_wrapper":
        raise Refusal("it is not a transformers model. Name a timm model as hf-hub:owner/name.")
    config = stored
    if tower := stored.get("vision_config"):
        config = {"model_type": f"{stored['model_type']}_vision_model"} | tower
    # Such a config names other repositories, or kernels, which transformers would download.
    if parts := [k for k, v in config.items() if v and k.endswith(("backbone", "_config"))]:
        raise Refusal(f"it is more than a plain vision network (see its {parts[0]}). {OWN_CLASS}")
    unused = ("implementation", "dtype", "label", "architectures", "transformers_")
    return {
        key: value
        for key, value in config.items()
        if not key.startswith("_") and not any(word in key for word in unused)
    }


def shards_of(checkpoint: Path) -> list[Path]:
    if checkpoint.suffix != ".json":
        return [checkpoint]
    try:
        names = set(json.loads(checkpoint.read_bytes())["weight_map"].values())
        return [checkpoint.with_name(name) for name in sorted(names)]
    except (ValueError, KeyError, TypeError) as error:
        raise Refusal(f"{checkpoint} is no index of weights files ({describe(error)}).") from error


def input_recipe(file: Path) -> dict[str, Any]:
    """What a preprocessor_config.json does to a square tile."""
    library = _library()
    try:
        with _quiet():
            processor = library.AutoImageProcessor.from_pretrained(
                file, trust_remote_code=False, local_files_only=True
            )
        given = processor.to_dict()
        resized = side = given["size"].get("shortest_edge") or given["size"]["height"]
        if given.get("do_center_crop"):
            side = given["crop_size"]["height"]
        elif given.get("crop_pct") and side < 384:  # ConvNeXt's rule
            resized = int(side / given["crop_pct"])
        scale = 255 * (given["rescale_factor"] if given["do_rescale"] else 1)
        mean, std = (given["image_mean"], given["image_std"]) if given["do_normalize"] else (0, 1)
        recipe = {
            "mean": (torch.tensor(mean).double().expand(3) / scale).round(decimals=6).tolist(),
            "std": (torch.tensor(std).double().expand(3) / scale).round(decimals=6).tolist(),
            "input_size": side,
            "crop": min(side / resized, 1.0) if given.get("do_resize", True) else 1.0,
            "interpolation": "bilinear" if given.get("resample") == BILINEAR else "bicubic",
        }
        _verify(recipe, processor)
    except Exception as error:  # every family has a processor of its own
        raise Refusal(f"cannot follow its {file.name} ({describe(error)}). {BY_HAND}") from error
    return recipe


def _verify(recipe: dict[str, Any], processor: Any) -> None:
    """On ramps of colour, a wrong crop, scale or order of channels shows, and resampling hardly."""
    ramp = torch.arange(256, dtype=torch.uint8).expand(256, 256)
    tile = torch.stack([ramp, ramp.T, torch.full_like(ramp, 40)])
    pixels = processor(tile, return_tensors="pt")["pixel_values"][0]
    mean, std = (torch.tensor(recipe[name])[:, None, None] for name in ("mean", "std"))
    offsets = ((torch.arange(recipe["input_size"]) + 0.5) / recipe["input_size"] - 0.5) * recipe[
        "crop"
    ]
    seen = (127.5 + 256 * offsets).expand(len(offsets), -1)
    expected = torch.stack([seen, seen.T, torch.full_like(seen, 40)])
    if pixels.shape != expected.shape or (255 * (pixels * std + mean) - expected).abs().max() > 3:
        raise Refusal("it does more than resize, crop and normalise")


def _build(config: dict[str, Any]) -> Any:
    library, kind = _library(), config["model_type"]
    if kind not in library.CONFIG_MAPPING:
        raise Refusal(f"transformers {library.__version__} has no '{kind}' model. {OWN_CLASS}")
    if kind == "vit_mae":  # it would hide three quarters of every tile, at random
        config = config | {"mask_ratio": 0.0}
    settings = library.CONFIG_MAPPING[kind].from_dict(config)
    network = library.MODEL_MAPPING.get(type(settings), None)
    if getattr(network, "main_input_name", None) != "pixel_values":
        raise Refusal(f"'{kind}' is not a model of images alone.")
    return library.AutoModel.from_config(settings, trust_remote_code=False, dtype=torch.float32)


def _library() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise Refusal("this encoder needs `pip install transformers`.") from error
    return transformers


@contextmanager
def _quiet() -> Iterator[None]:
    """Its reports and bars would tell of unused heads, which are no concern here."""
    logging = _library().logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
