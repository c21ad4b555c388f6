"""What `list` shows: the models, augmentations and encoders, with their options."""

import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

import polars as pl

from milbench.augment import Augmentation
from milbench.components import built_in
from milbench.features.presets import presets
from milbench.models import Model
from milbench.options import Declared, declared_options
from milbench.pipeline.outcome import Outcome
from milbench.pipeline.terminal import Terminal
from milbench.slides.stain import STAINS
from milbench.study.json_schema import ENCODER_OPTIONS, summary
from milbench.study.reading import is_section


def catalogue(terminal: Terminal) -> Outcome:
    entries: list[tuple[str, str, list[type]]] = [
        *(("model", name, [kind]) for name, kind in built_in(Model).items()),
        *(("augmentation", name, [kind]) for name, kind in built_in(Augmentation).items()),
        *(("stain", name, [kind]) for name, kind in STAINS.items()),
        ("encoder", "any named encoder", [*ENCODER_OPTIONS]),
    ]
    rows: list[dict[str, Any]] = []
    for kind, name, owners in entries:
        if not rows or rows[-1]["kind"] != kind:
            terminal.say(f"\n{kind.capitalize()}s", "bold underline")
        text = summary(owners[0])
        terminal.say(f"{name}: {text}", "bold")
        options = [
            {"option": option, "default": default_text(declared), "help": _help(declared)}
            for owner in owners
            for option, declared in all_options(owner)
        ]
        for each in options:
            terminal.say(f"    {each['option']} = {each['default']}".ljust(29) + f" {each['help']}")
        rows.append({"kind": kind, "name": name, "summary": text, "options": options})
    terminal.say("\nEncoder presets", "bold underline")
    for name, preset in presets().items():
        crop = f" of the central {preset.crop:.1%}" if preset.crop < 1 else ""
        text = (
            f"{preset.summary}; tiles of {preset.tile} px at {preset.mpp:g} µm/px, seen as "
            f"{preset.input_size} px{crop}, {preset.pooling}, {preset.width} wide"
        )
        terminal.say(f"{name}: {text}", "bold")
        terminal.say(f"    {preset.terms}")
        text = f"{text}. {preset.terms}"
        rows.append({"kind": "encoder", "name": name, "summary": text, "options": []})
    terminal.say("\nName a class of your own as package.module:Class.")
    return Outcome(pl.DataFrame(rows))


def all_options(owner: type, prefix: str = "") -> Iterator[tuple[str, Declared]]:
    """Each is followed by those nested in it, such as `gan.lr`."""
    for name, declared in declared_options(owner).items():
        yield prefix + name, declared
        for kind in (declared.type, *get_args(declared.type)):
            if is_section(kind):
                yield from all_options(kind, f"{prefix}{name}.")
            elif get_origin(kind) is dict and is_section(each := get_args(kind)[1]):
                yield from all_options(each, f"{prefix}{name}.NAME.")


def default_text(declared: Declared) -> str:
    """The default, as a study file would have it."""
    if isinstance(declared.default, str):
        return declared.default
    return "required" if declared.required else json.dumps(declared.default, default=lambda _: {})


def _help(declared: Declared) -> str:
    choices = get_args(declared.type) if get_origin(declared.type) is Literal else ()
    return (f"{' or '.join(map(str, choices))}: " if choices else "") + declared.option.help
