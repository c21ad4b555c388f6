"""Reads the lists of models, augmentations and encoders, and names their entries."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from milbench.analysis.decision import Decision
from milbench.augment import Augmentation
from milbench.augment.chain import Chain
from milbench.components import Component, find
from milbench.errors import Refusal, describe, suggest
from milbench.features import weights
from milbench.features.encoder import Encoder
from milbench.models import Model
from milbench.options import declared_options
from milbench.slides.stain import STAINS, Stain
from milbench.storage import Digests, content_key, keyed
from milbench.study.reading import Reader
from milbench.study.schema import Entry, Trained
from milbench.training.settings import Training


class Written(NamedTuple):
    """An entry as the study file has it."""

    name: str
    options: dict[str, Any]
    where: str


class Resolved(NamedTuple):
    value: Any
    identity: object


def read_models(
    reader: Reader, given: object, training: Training, section: object = None
) -> list[Entry[Trained]]:
    """`section` is the study's `decision`."""
    usual = reader.section(Decision, section, "decision") or Decision()

    def resolve(entry: Written) -> Resolved:
        component = _component(reader, entry, Model, Training, Decision)
        own = declared_options(component.type)
        rest = {key: value for key, value in entry.options.items() if key not in own}
        settings = replace(training, **reader.options(Training, rest, entry.where))
        decision = replace(usual, **reader.options(Decision, rest, entry.where))
        model = Trained(
            component, settings if settings.is_automatic else settings.fixed(), decision
        )
        return Resolved(model, model.identity)

    return _read(reader, given, "models", resolve)


def with_fixed_epochs(models: list[Entry[Trained]]) -> list[Entry[Trained]]:
    """For a dataset that states its validation. An entry that becomes another keeps its own key."""
    found, taken = [], {entry.key for entry in models}
    for entry in models:
        model = replace(entry.value, training=entry.value.training.fixed())
        key = _key(model.identity)
        found.append(Entry(entry.label, model, entry.key if key in taken else key))
        taken.add(key)
    return found


def read_augmentations(reader: Reader, given: object) -> list[Entry[Component[Augmentation]]]:
    def resolve(entry: Written) -> Resolved:
        if entry.name != Chain.name:
            component = _component(reader, entry, Augmentation)
        else:
            reader.known_keys(entry.options, ["steps", "alias"], entry.where)
            if not (isinstance(steps := entry.options.get("steps"), list) and steps):
                raise Refusal("a chain needs `steps`, a list of augmentations.")
            written = (_written(reader, step, f"{entry.where}.steps") for step in steps)
            options = {"steps": [_component(reader, step, Augmentation) for step in written]}
            component = replace(find(entry.name, Augmentation, reader.folder), options=options)
        try:
            component.build()
        except Exception as error:  # a user's class can raise anything
            raise Refusal(describe(error)) from error
        return Resolved(component, component.identity)

    return _read(reader, given, "augmentations", resolve)


def read_stains(reader: Reader, given: object) -> list[Entry[Stain | None]]:
    def resolve(entry: Written) -> Resolved:
        if (name := entry.name.casefold()) == "none":
            reader.known_keys(entry.options, ["alias"], entry.where)
            return Resolved(None, None)
        if name not in STAINS:
            raise Refusal(f"unknown stain method '{name}'. {suggest(name, ['none', *STAINS])}")
        stain = STAINS[name](**_options(reader, entry, STAINS[name]))
        return Resolved(stain, [name, stain.given_reference])

    return _read(reader, given, "stains", resolve)


def read_encoders(
    reader: Reader, given: object, digests: Digests
) -> list[Entry[weights.EncoderSpec]]:
    def resolve(entry: Written) -> Resolved:
        if weights.is_own_class(entry.name):
            spec = weights.own_encoder(_component(reader, entry, Encoder, weights.Shortcuts))
        else:
            settings = _options(reader, entry, weights.TimmSettings, weights.Shortcuts)
            spec = weights.named_encoder(
                entry.name, weights.TimmSettings(**settings), digests, reader.folder
            )
        chosen = reader.options(weights.Shortcuts, entry.options, entry.where)
        spec = replace(spec, shortcuts=weights.Shortcuts(**chosen))
        simclr = spec.simclr and keyed(spec.simclr, slides=Path(spec.simclr.slides).name)
        return Resolved(spec, [spec.key, spec.shortcuts, simclr])

    return _read(reader, given, "encoders", resolve)


def _component[T](reader: Reader, entry: Written, base: type[T], *also: type) -> Component[T]:
    component = find(entry.name, base, reader.folder)
    declared = declared_options(component.type)
    defaults = {name: each.default for name, each in declared.items() if not each.required}
    return replace(component, options=defaults | _options(reader, entry, component.type, *also))


def _options(reader: Reader, entry: Written, owner: type, *also: type) -> dict[str, Any]:
    valid = [*(name for each in (owner, *also) for name in declared_options(each)), "alias"]
    reader.known_keys(entry.options, valid, entry.where)
    return reader.options(owner, entry.options, entry.where)


def _read(
    reader: Reader, given: object, section: str, resolve: Callable[[Written], Resolved]
) -> list[Entry[Any]]:
    found: dict[str, tuple[Written, Any]] = {}
    items = given if isinstance(given, list) else [given]
    if not items:
        reader.problems.add(f"{section}: the list is empty. Name at least one.")
    for number, item in enumerate(items, 1):
        where = f"{section}[{number}]"
        with reader.problems.gather(where):
            before = len(reader.problems.found)
            entry = _written(reader, item, where)
            value, identity = resolve(entry)
            if len(reader.problems.found) > before:
                continue
            first, _ = found.setdefault(_key(identity), (entry, value))
            if first is not entry:
                raise Refusal(f"it has the same settings as {first.where}. Remove one of them.")
    labels = _labels([entry for entry, _ in found.values()])
    for label, times in Counter(labels).items():
        if times > 1:
            reader.problems.add(f"{section}: two entries go by '{label}'. Give each its own alias.")
    return [Entry(label, found[key][1], key) for label, key in zip(labels, found, strict=True)]


def _key(identity: object) -> str:
    try:
        return content_key(identity)
    except (OSError, AttributeError, TypeError) as error:
        raise Refusal(
            f"options must be plain values or existing files ({describe(error)})"
        ) from error


def _written(reader: Reader, item: object, where: str) -> Written:
    options = reader.mapping(item, where) if isinstance(item, dict) else {"name": item}
    name = options.pop("name", None)
    if not isinstance(name, str):
        raise Refusal("write an entry as a name, or as {name: ..., option: value}.")
    if not isinstance(options.get("alias", ""), str | int | float):
        raise Refusal("an alias must be text.")
    return Written(name.strip(), options, where)


def _labels(entries: list[Written]) -> list[str]:
    """The alias; else the name, with the options that set it apart from its namesakes."""
    labels = []
    for entry in entries:
        namesakes = [e for e in entries if e.name == entry.name and "alias" not in e.options]
        differing = [
            f"{key}={str(value).lower() if isinstance(value, bool) else value}"
            for key, value in entry.options.items()
            if any(other.options.get(key) != value for other in namesakes)
        ]
        detail = f"({', '.join(differing)})" if differing else ""
        labels.append(str(entry.options.get("alias", entry.name + detail)))
    return labels
