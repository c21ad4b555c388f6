"""Classes as plain values, so that an output folder can rebuild its models without the study."""

import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from milbench.components import Component, built_in, find, has_source
from milbench.errors import Problems, Refusal
from milbench.features.encoder import Encoder
from milbench.features.weights import EncoderSpec, Shortcuts
from milbench.options import declared_options
from milbench.pipeline.manifest import ClassCard, EncoderCard
from milbench.storage import OutputFolder, atomic, file_digest
from milbench.study.reading import Reader


def class_card(component: Component[Any], output: OutputFolder) -> ClassCard:
    """Also stores the user's own modules as they are now, and the files that its options name."""
    options, files = dict(component.options), {}
    if component.beside_study and (root := component.import_root):
        files = {path.relative_to(root): text for path, text in component.modules.values()}
    for relative, text in files.items():
        if not (copy := output.code(component.source_digest) / relative).exists():
            with atomic(copy) as temporary:
                temporary.write_bytes(text)
    for name, value in component.options.items():
        if isinstance(value, Path):
            options[name] = Path("files", file_digest(value), value.name)
            if not (copy := output.code(component.source_digest) / options[name]).exists():
                with atomic(copy) as temporary:
                    shutil.copyfile(value, temporary)
    options = to_jsonable_python(options, fallback=str)
    return ClassCard(component.name, options, component.source_digest or None)


def encoder_card(spec: EncoderSpec, output: OutputFolder) -> EncoderCard:
    return EncoderCard(
        spec.name, spec.key, class_card(spec.component, output), asdict(spec.shortcuts)
    )


def rebuild[T](
    card: ClassCard, base: type[T], output: OutputFolder, trust_code: bool
) -> Component[T]:
    folder = output.code(card.source or "")
    if card.source is None:
        if (kind := built_in(base).get(card.reference)) is None:
            raise Refusal(
                f"this milbench has no {base.__name__.lower()} {card.reference}. Upgrade it."
            )
        component = Component.of(kind)
    elif not trust_code:
        raise Refusal(
            f"{card.reference} is not part of milbench, and using it runs its code. If you trust "
            f"{output.root}, add --trust-code."
        )
    elif not has_source(component := find(card.reference, base, folder), card.source):
        raise Refusal(f"{card.reference} has changed since it was trained. Restore that version.")
    options = restored_options(component.type, card.options, folder)
    return replace(component, options=card.options | options)


def restored_options(owner: type, stored: dict[str, Any], folder: Path = Path()) -> dict[str, Any]:
    """Options from JSON, in their own types again. Those added since get their old behaviour."""
    reader = Reader(folder, problems := Problems())
    options = reader.options(owner, stored, owner.__name__)
    problems.refuse_if_any()
    added = {name: each for name, each in declared_options(owner).items() if name not in stored}
    return {name: each.old for name, each in added.items()} | options


def rebuild_encoder(card: EncoderCard, output: OutputFolder, trust_code: bool) -> EncoderSpec:
    component = rebuild(card.network, Encoder, output, trust_code)
    shortcuts = Shortcuts(**restored_options(Shortcuts, card.shortcuts))
    return EncoderSpec(component, card.key, None, shortcuts, name=card.name)
