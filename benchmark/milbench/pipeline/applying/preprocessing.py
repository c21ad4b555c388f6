"""Takes new slides or features through the very steps that the training slides took."""

from dataclasses import dataclass, replace
from pathlib import Path

from milbench.cohort.labels import fold_label
from milbench.errors import Refusal, some
from milbench.pipeline import cards, foreign_features
from milbench.pipeline.applying.choice import Trained
from milbench.pipeline.applying.inputs import Inputs
from milbench.pipeline.extraction import Extractor
from milbench.pipeline.foreign_features import Faults
from milbench.pipeline.records import read_map
from milbench.slides.stain import STAINS
from milbench.study import types
from milbench.study.feature_sets import FeatureSet
from milbench.study.intake import Intake, find_outlines
from milbench.study.inventory import Source, Wanted
from milbench.study.schema import Entry


@dataclass(frozen=True)
class Preprocessing:
    trained: Trained
    inputs: Inputs
    mpp: float | None
    regions: Path | None
    trust_code: bool

    def feature_sets(self, extractor: Extractor) -> dict[str, FeatureSet]:
        """For each split: the same one, unless its stain or encoder was fitted on that split."""
        dataset, configuration = self.trained.dataset, self.trained.configuration
        slides = self.inputs.are_slides
        if slides and not configuration.encoder:
            raise Refusal("this model was trained on ready-made features. Give features like them.")
        card = configuration.encoder if slides else None
        spec = card and cards.rebuild_encoder(card, self.trained.output, self.trust_code)
        stain = STAINS[configuration.stain]() if slides and configuration.stain else None
        wanted = self._slides(extractor) if slides else self._features()
        sources = dict(zip(self.inputs.paths, extractor.inventory.survey(wanted), strict=True))
        if all(source.status != "ok" for source in sources.values()):
            name, first = next(iter(sources.items()))
            raise Refusal(f"none of the files can be used. The first, {name}: {first.reason}")
        base = FeatureSet(
            "",
            sources,
            Entry(configuration.names["encoder"], spec) if spec else None,
            Entry(configuration.names["stain"], stain),
            dataset.max_tiles,
            self.trained.manifest.seed,
            self._bags(),
        )
        found: dict[str, FeatureSet] = {}
        for split in dict.fromkeys(run.split for run, _ in self.trained.runs):
            own = configuration.fitted[split]
            twins = (found[other] for other in found if configuration.fitted[other] == own)
            fitted = replace(base, encoder_key=own.encoder_key, reference=own.reference)
            found[split] = next(twins, fitted)
        if not slides:
            foreign_features.refuse(self._by_notes(sources))
        extractor.prepare(distinct := list(dict.fromkeys(found.values())))
        if not slides:
            foreign_features.refuse(self._by_values(sources, extractor))
        extractor.embed(distinct)
        return found

    def _bags(self) -> dict[str, list[str]]:
        names, patients = self.inputs.paths, self.inputs.patients
        if not self.trained.dataset.patient_bags or (len(names) == 1 and not patients):
            return {name: [name] for name in names}
        if unknown := sorted(names.keys() - patients.keys()):
            raise Refusal(
                "this model pools each patient's slides. Give a --table with slide_id and "
                f"patient_id. No patient is known for {some(unknown, 5)}."
            )
        bags: dict[str, list[str]] = {}
        spellings: dict[str, str] = {}
        for name in names:
            patient = spellings.setdefault(fold_label(patients[name]), patients[name])
            bags.setdefault(patient, []).append(name)
        return bags

    def _features(self) -> list[Wanted]:
        mpp = self.inputs.mpp
        return [Wanted(path, None, mpp.get(s, self.mpp)) for s, path in self.inputs.paths.items()]

    def _slides(self, extractor: Extractor) -> list[Wanted]:
        dataset, encoder = self.trained.dataset, self.trained.configuration.names["encoder"]
        if (stored := dataset.encoder_intakes.get(encoder, dataset.intake)) is None:
            raise Refusal(
                "its dataset unites slides that were tiled in different ways, so there is no one "
                "way to tile new ones. Embed them with `milbench embed`, and give the features."
            )
        intake = Intake.restored(stored)
        intake = replace(intake, usual=replace(intake.usual, mpp=self.mpp))
        if self.mpp:
            others = {kind: replace(own, mpp=None) for kind, own in intake.types.items()}
            intake = replace(intake, types=others)
        paths, kinds, outlines = self.inputs.paths, self._types(intake, extractor), {}
        if self.regions and not (intake.regions and intake.regions.restrict):
            raise Refusal("--regions has no effect: this model's tiles were not restricted to any.")
        if self.regions and intake.regions:
            drawn = replace(intake.regions, path=self.regions)
            outlines = find_outlines(drawn, set(paths), extractor.inventory.digests)
        elif intake.regions and intake.regions.restrict:
            notice = (
                "The model saw tiles inside drawn regions. Without --regions, all tissue is used."
            )
            extractor.terminal.notices([notice])
        return [
            intake.wanted(path, kinds.get(slide), self.inputs.mpp.get(slide), outlines.get(slide))
            for slide, path in paths.items()
        ]

    def _types(self, intake: Intake, extractor: Extractor) -> dict[str, str]:
        given = intake.named_types(self.inputs.types)
        blank = {slide: path for slide, path in self.inputs.paths.items() if slide not in given}
        if not intake.types or not blank:
            return given
        if self.trained.dataset.type_classifier is None:
            raise Refusal(
                f"this model reads each type of slide in its own way ({some(intake.types)}). Give "
                f"a --table with slide_id and type. No type is known for {some(blank, 5)}."
            )
        card, classifier = self.trained.dataset.type_classifier
        encoder = cards.rebuild_encoder(card, self.trained.output, self.trust_code)
        digests = extractor.inventory.digests
        seen = types.thumbnails(blank, encoder, digests)
        extractor.look_at_thumbnails(encoder, [blank[s] for s, found in seen.items() if not found])
        seen = types.thumbnails(blank, encoder, digests)
        return given | {slide: classifier(features) for slide, features in seen.items() if features}

    def _by_notes(self, sources: dict[str, Source]) -> Faults:
        configuration, width = self.trained.configuration, self.trained.runs[0][1].width
        expected = [configuration.fitted[run.split] for run, _ in self.trained.runs]
        for name, shape in ((name, s.shape) for name, s in sources.items() if s.shape):
            stated = expected[0].encoder_name
            if shape.width != width:
                yield name, f"they have a width of {shape.width}, and the model takes {width}"
            elif shape.encoder and stated and shape.encoder.casefold() != stated.casefold():
                yield name, f"they are from {shape.encoder}, and the model takes {stated}"
            elif configuration.encoder and not shape.made_by:
                yield name, "milbench did not embed them, so nothing says how they were made"
            else:
                for fitted in expected:
                    yield from foreign_features.by_recipe({name: sources[name]}, fitted.made_by)

    def _by_values(self, sources: dict[str, Source], extractor: Extractor) -> Faults:
        names = self.trained.configuration.names.items()
        entry = next((m for m in self.trained.manifest.maps if m.names.items() <= names), None)
        if known := entry and read_map(self.trained.output.root / entry.file):
            output = extractor.inventory.output
            yield from foreign_features.by_values(
                sources, output, known.centre, known.least_likeness
            )
