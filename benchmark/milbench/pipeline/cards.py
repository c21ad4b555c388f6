"""Classes as plain values, so that an output folder can rebuild its models without the study."""

import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from milbench.components import Component, find, reference_to
from milbench.errors import Problems, Refusal
from milbench.features.encoder import Encoder
from milbench.features.weights import EncoderSpec, Shortcuts
from milbench.pipeline.manifest import ClassCard, EncoderCard
from milbench.storage import OutputFolder, atomic, file_digest
from milbench.study.reading import Reader


def class_card(component: Component[Any], output: OutputFolder) -> ClassCard:
    """Also stores the user's own modules as they are now, and the files that its options name."""
    options, root = dict(component.options), component.import_root or Path()
    files = {file.relative_to(root): file for file in component.own_files}
    for name, value in component.options.items():
        if isinstance(value, Path):
            options[name] = Path("files", file_digest(value), value.name)
            files[options[name]] = value
    for relative, file in files.items():
        if not (copy := output.code(component.source_digest) / relative).exists():
            with atomic(copy) as temporary:
                shutil.copyfile(file, temporary)
    options = to_jsonable_python(options, fallback=str)
    return ClassCard(component.reference, options, component.source_digest or None)


def encoder_card(spec: EncoderSpec, output: OutputFolder) -> EncoderCard:
    return EncoderCard(
        spec.name, spec.key, class_card(spec.component, output), asdict(spec.shortcuts)
    )


def rebuild[T](
    card: ClassCard, base: type[T], output: OutputFolder, trust_code: bool
) -> Component[T]:
    if card.source is None:
        return replace(reference_to(card.reference, base), options=card.options)
    if not trust_code:
        raise Refusal(
            f"{card.reference} is not part of milbench, and using it runs its code. If you trust "
            f"{output.root}, add --trust-code."
        )
    component = find(card.reference, base, output.code(card.source))
    if component.source_digest != card.source:
        raise Refusal(f"{card.reference} has changed since it was trained. Restore that version.")
    reader = Reader(output.code(card.source), problems := Problems())
    options = card.options | reader.options(component.type, card.options, card.reference)
    problems.refuse_if_any()
    return replace(component, options=options)


def rebuild_encoder(card: EncoderCard, output: OutputFolder, trust_code: bool) -> EncoderSpec:
    component = rebuild(card.network, Encoder, output, trust_code)
    return EncoderSpec(component, card.key, None, Shortcuts(**card.shortcuts), name=card.name)
