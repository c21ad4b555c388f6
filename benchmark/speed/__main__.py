"""python -m speed [GROUP ...]"""

import argparse
import tempfile
from pathlib import Path

import torch

from speed import peers
from speed.measure import CORES, DEVICE, apart, print_rows

# Each group's module, its function, and a library that a bare GPU machine may lack.
GROUPS = {
    "reading": ("reading", "rows", "openslide"),
    "stain": ("stain", "rows", "cv2"),
    "embedding": ("embedding", "rows", "timm"),
    "training": ("training", "rows", "torch"),
    "ensembles": ("training", "ensemble_rows", "torch"),
    "models": ("methods", "model_rows", "torch"),
    "augmentations": ("methods", "augmentation_rows", "torch"),
    "formats": ("formats", "rows", "pyvips"),
    "commands": ("commands", "rows", "ray"),
    "study": ("studies", "mixup_rows", "ray"),
    "overhead": ("studies", "overhead_rows", "ray"),
    "scale": ("scale", "rows", "ray"),
    "memory": ("memory", "rows", "openslide"),
    "gpu-embedding": ("gpu_embedding", "rows", "openslide"),
    "gpu-training": ("gpu_training", "rows", "polars"),
    "gpu-study": ("gpu_study", "rows", "openslide"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time milbench beside plain code and its peers.")
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; by default all")
    groups = parser.parse_args().groups or list(GROUPS)
    if unknown := set(groups) - GROUPS.keys():
        parser.error(f"unknown group: {', '.join(unknown)}")
    card = f", {torch.cuda.get_device_name()}" if DEVICE == "cuda" else ""
    print(f"{CORES} cores of {torch.cpu.get_capabilities().get('cpu_name')}{card}")
    print("Peers found:", ", ".join(filter(peers.installed, peers.PEERS)) or "none", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for group in groups:
            module, function, needs = GROUPS[group]
            if group.startswith("gpu") and DEVICE != "cuda":
                print(f"Skipped {group}: it needs a GPU.")
            elif peers.installed(needs):
                apart(print_rows, f"speed.{module}", function, Path(folder))
            else:
                print(f"Skipped {group}: it needs {needs}.")


if __name__ == "__main__":
    main()
