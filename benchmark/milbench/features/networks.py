"""Resolves an encoder's name to a network, its own input recipe, and where its weights are."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from milbench.errors import Refusal, describe, some, suggest
from milbench.features import hub, transformers_encoder
from milbench.features.encoder import LibraryEncoder, TimmEncoder
from milbench.features.presets import Preset, presets
from milbench.features.transformers_encoder import TransformersEncoder

HUB_PREFIXES = ("hf-hub:", "hf_hub:")
TRANSFORMERS_PREFIX = "transformers:"
SHARDED = tuple(f"{name}.index.json" for name in hub.WEIGHTS)
Options = dict[str, Any]


@dataclass(frozen=True)
class Network:
    name: str
    kind: type[LibraryEncoder]
    options: Options
    fetch: Callable[[], Path]
    """Gives the checkpoint, downloading it if need be."""
    remarks: Sequence[str] = ()
    tiling: Options = field(default_factory=dict)
    """The size and resolution of the tiles that it is made for, if they are known."""


@dataclass(frozen=True)
class Files:
    """A model's files: in a repository, unless the user has a checkpoint or a folder of them."""

    repository: str
    local: Path | None

    def get(self, names: Sequence[str], otherwise: str = hub.BY_HAND) -> Path:
        if self.local is None:
            return hub.download(self.repository, names, otherwise)
        folder = self.local if self.local.is_dir() else self.local.parent
        for name in names:
            if (folder / name).is_file():
                return folder / name
        remedy = "Copy it from the model's repository." if otherwise == hub.BY_HAND else otherwise
        raise Refusal(f"{folder} has no {some(names, between=' or ')}. {remedy}")

    def config(self) -> Options:
        path = self.get(["config.json"])
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise Refusal(f"cannot read {path} ({describe(error)}). Download it again.") from error

    def checkpoint(self, names: Sequence[str] = hub.WEIGHTS) -> Path:
        if self.local and self.local.is_file():
            return self.local
        found = self.get(names)
        if found.name in SHARDED and not self.local:
            commit = f"{self.repository.partition('@')[0]}@{found.parent.name}"
            for shard in transformers_encoder.shards_of(found):
                hub.download(commit, [shard.name])
        return found


def find(name: str, args: Options, given: Options, weights: Path | None, folder: Path) -> Network:
    """`given` is what the user has set of the recipe; `folder` is where relative paths start."""
    source = name.partition(":")[2]
    if preset := presets().get(name.casefold()):
        network = _preset(preset, args, Files(preset.repository, weights))
        return replace(
            network, name=name.casefold(), remarks=[preset.terms], tiling=preset.tiling(given)
        )
    if name.startswith(TRANSFORMERS_PREFIX):
        return _transformers(_transformers_files(source, weights, folder), args, given)
    if name.startswith(HUB_PREFIXES):
        return _timm_on_hub(Files(source, weights), args, given)
    return _timm(name, args, given, weights)


def _preset(preset: Preset, args: Options, files: Files) -> Network:
    if preset.architecture is None:
        return _transformers(files, args, preset.recipe)
    args = _with_activation(preset.args | args)
    options = {"architecture": preset.architecture, "args": args} | preset.recipe
    return Network(preset.architecture, TimmEncoder, options, files.checkpoint)


def _transformers_files(source: str, weights: Path | None, folder: Path) -> Files:
    path = folder / os.path.expanduser(source)
    if path.is_dir():
        if weights:
            raise Refusal(f"{path} holds the weights already. Leave out `weights`.")
        return Files(path.resolve().name, path)
    if source.startswith((".", "/", "~")):
        raise Refusal(f"the folder {path} does not exist.")
    return Files(source, weights)


def _transformers(files: Files, args: Options, given: Options) -> Network:
    config = transformers_encoder.network_config(files.config()) | args
    recipe = given
    if not given.keys() >= {"mean", "std", "input_size"}:
        file = files.get(["preprocessor_config.json"], transformers_encoder.BY_HAND)
        recipe = transformers_encoder.input_recipe(file)
    fetch = partial(files.checkpoint, hub.WEIGHTS + SHARDED)
    return Network(files.repository, TransformersEncoder, {"config": config} | recipe, fetch)


def _timm(name: str, args: Options, given: Options, weights: Path | None) -> Network:
    architecture, config = _timm_config(name)

    def fetch() -> Path:
        if not (weights or config.get("hf_hub_id")):
            raise Refusal(f"timm has no weights for '{name}'. Give a checkpoint as `weights`.")
        names = [config["hf_hub_filename"]] if config.get("hf_hub_filename") else hub.WEIGHTS
        return Files(config.get("hf_hub_id") or "", weights).checkpoint(names)

    options = _timm_options(architecture, config, args, given)
    return Network(architecture, TimmEncoder, options, fetch)


def _timm_on_hub(files: Files, args: Options, given: Options) -> Network:
    beside = files.local and (files.local.is_dir() or files.local.with_name("config.json").exists())
    stored = (files if beside else replace(files, local=None)).config()
    if "architecture" not in stored:
        name = TRANSFORMERS_PREFIX + files.repository
        raise Refusal(f"{files.repository} is not a timm model. Try `{name}`.")
    architecture, defaults = _timm_config(stored["architecture"])
    config = defaults | stored.get("pretrained_cfg", stored)
    options = _timm_options(architecture, config, (stored.get("model_args") or {}) | args, given)
    # The configs of some repositories lack arguments, or state another model's mean and std.
    repository = files.repository.casefold()
    remarks = [
        f"The preset `{name}` has this model's own recipe, which its config.json may lack."
        for name, preset in presets().items()
        if preset.repository.casefold() == repository and not repository.startswith("timm/")
    ]
    return Network(files.repository, TimmEncoder, options, files.checkpoint, remarks)


def _timm_config(name: str) -> tuple[str, Options]:
    import timm

    architecture, _, tag = name.partition(".")
    known = timm.is_model(architecture) and (not tag or name in timm.list_pretrained())
    if not known or (config := timm.get_pretrained_cfg(name)) is None:
        hint = suggest(name, [*presets(), *timm.list_pretrained()])
        if "/" in name:
            hint = f"Write hf-hub:{name} for a timm model, or {TRANSFORMERS_PREFIX}{name}."
        raise Refusal(f"there is no preset, and timm has no model '{name}'. {hint}")
    return f"{architecture}.{config.tag}" if config.tag else architecture, config.to_dict()


def _timm_options(architecture: str, config: Options, args: Options, given: Options) -> Options:
    """The whole tile, resized only for a network that is built for one size."""
    side = given.get("input_size")
    if config.get("fixed_input_size"):
        args = {"img_size": side or config["input_size"][-1]} | args
        side = side or int(torch.tensor(args["img_size"]).max())
    recipe = {"mean": config["mean"], "std": config["std"], "input_size": side}
    return {"architecture": architecture, "args": _with_activation(args)} | recipe


def _with_activation(args: Options) -> Options:
    """SwiGLU has SiLU, but timm's networks pass it their own GELU, and no weight shows that."""
    if args.get("mlp_layer") == "SwiGLUPacked" and not args.get("act_layer"):
        return args | {"act_layer": "silu"}
    return args
