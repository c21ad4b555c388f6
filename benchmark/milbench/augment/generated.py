from typing import Annotated

from milbench.augment.base import Augmentation, Sample, TrainingBags
from milbench.augment.draws import Draws
from milbench.augment.gan import Gan, MapMaker, square_maps
from milbench.augment.gan_training import fit_gan
from milbench.options import Option


class WithGan(Augmentation):
    """An augmentation that draws on a GAN. In a study, `maker` is fitted beforehand and shared."""

    gan: Gan | None
    maker: MapMaker | None = None

    def fit(self, bags: TrainingBags) -> None:
        if self.gan is not None and self.maker is None:
            self.maker, _ = fit_gan(
                self.gan, square_maps(bags, self.gan.size), bags.targets, seed=0
            )


class Generated(WithGan):
    """Replaces a bag by a map that a GAN makes for its class."""

    name = "generated"
    needs = frozenset({"coordinates", "grid"})

    def __init__(
        self,
        *,
        share: Annotated[float, Option("probability that a bag is replaced", gt=0, le=1)] = 0.5,
        gan: Annotated[Gan, Option("how to fit it")] = Gan(),  # noqa: B008 - it is frozen
    ) -> None:
        self.share, self.gan = share, gan

    def __call__(self, sample: Sample, draws: Draws) -> Sample:
        assert self.maker is not None
        return self.maker.like(sample, draws) if draws.rng.random() < self.share else sample
