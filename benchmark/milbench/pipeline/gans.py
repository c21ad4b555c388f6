"""The GAN stage: one fit for each split and setting, which all its runs share."""

from collections.abc import Sequence
from functools import partial

from safetensors.torch import save_file

from milbench.augment import Draws
from milbench.augment.gan import square_maps
from milbench.augment.gan_checks import check_gan
from milbench.augment.gan_training import fit_gan
from milbench.pipeline.bench import Bench
from milbench.pipeline.records import WEIGHTS, GanRecord, read_gan, write_record
from milbench.pipeline.runs import Group
from milbench.pipeline.specs import GanSpec
from milbench.pipeline.terminal import Terminal
from milbench.runtime.cluster import Cluster
from milbench.runtime.work import Failure, Seat
from milbench.storage import OutputFolder, atomic
from milbench.study.plan import Plan
from milbench.training.data import CappedBags


def fit_gans(plan: Plan, groups: list[Group], cluster: Cluster, terminal: Terminal) -> None:
    output = plan.study.output
    needed = {gan.key: gan for group in groups for run in group.runs if (gan := run.spec.gan)}
    specs = [spec for key, spec in needed.items() if read_gan(output.gan(key)).failure]
    per_gpu = plan.study.resources.trials_per_gpu
    results = cluster.map("trials", partial(GanFitter, output, specs), range(len(specs)), per_gpu)
    with terminal.progress("Fitting GANs", len(specs), "GANs") as advance:
        for index, result in results:
            if isinstance(result, Failure):
                write_record(output.gan(specs[index].key), GanRecord(failure=result.reason))
            advance(1)


class GanFitter:
    def __init__(self, output: OutputFolder, specs: Sequence[GanSpec], seat: Seat) -> None:
        self.output, self.specs, self.bench = output, specs, Bench(output, seat)

    def __call__(self, job: int) -> None:
        spec = self.specs[job]
        folder = self.output.gan(spec.key)
        bags = CappedBags(
            self.bench.training_part(spec.data), None, Draws(0, self.bench.seat.device)
        )
        real = square_maps(bags, spec.settings.size)
        maker, losses = fit_gan(spec.settings, real, bags.targets, spec.seed, folder / "checkpoint")
        with atomic(folder / WEIGHTS) as temporary:
            save_file(maker.state_dict(), temporary)
        judging, fooling = map(list, zip(*losses, strict=True))
        curves = {"discriminator_loss": judging, "generator_loss": fooling}
        write_record(
            folder,
            GanRecord(failure=None, losses=curves, checks=check_gan(maker, real, bags.targets)),
        )
        (folder / "checkpoint").unlink(missing_ok=True)
