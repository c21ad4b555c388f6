"""The papers behind methods, by the names that a study gives those. docs/methods.md lists them."""

from typing import NamedTuple


class Paper(NamedTuple):
    authors: str
    title: str
    venue: str
    year: int

    @property
    def short(self) -> str:
        return f"{self.authors}, {self.year}"

    @property
    def full(self) -> str:
        return f"{self.authors.removesuffix('.')}. {self.title}. {self.venue}, {self.year}."


_BY_NAMES = {
    ("abmil",): Paper(
        "Ilse et al.", "Attention-based deep multiple instance learning", "ICML", 2018
    ),
    ("acmil",): Paper(
        "Zhang et al.",
        "Attention-challenging multiple instance learning for whole slide image classification",
        "ECCV",
        2024,
    ),
    ("chowder",): Paper(
        "Courtiol et al.",
        "Classification and disease localization in histopathology using only global labels: "
        "a weakly-supervised approach",
        "arXiv:1802.02212",
        2018,
    ),
    ("clam_sb", "clam_mb"): Paper(
        "Lu et al.",
        "Data-efficient and weakly supervised computational pathology on whole-slide images",
        "Nature Biomedical Engineering",
        2021,
    ),
    ("dsmil",): Paper(
        "Li et al.",
        "Dual-stream multiple instance learning network for whole slide image classification "
        "with self-supervised contrastive learning",
        "CVPR",
        2021,
    ),
    ("dtfd",): Paper(
        "Zhang et al.",
        "DTFD-MIL: double-tier feature distillation multiple instance learning for "
        "histopathology whole slide image classification",
        "CVPR",
        2022,
    ),
    ("grid_attention",): Paper(
        "Brancati et al.",
        "Gigapixel histopathological image analysis using attention-based neural networks",
        "IEEE Access",
        2021,
    ),
    ("ilra",): Paper(
        "Xiang and Zhang",
        "Exploring low-rank property in multiple instance learning for whole slide image "
        "classification",
        "ICLR",
        2023,
    ),
    ("rrt",): Paper(
        "Tang et al.",
        "Feature re-embedding: towards foundation model-level performance in computational "
        "pathology",
        "CVPR",
        2024,
    ),
    ("transmil",): Paper(
        "Shao et al.",
        "TransMIL: transformer based correlated multiple instance learning for whole slide "
        "image classification",
        "NeurIPS",
        2021,
    ),
    ("wikg",): Paper(
        "Li et al.",
        "Dynamic graph representation with knowledge-aware attention for histopathology whole"
        " slide image analysis",
        "CVPR",
        2024,
    ),
    ("inter_mixup", "intra_mixup"): Paper(
        "Gadermayr et al.",
        "MixUp-MIL: a study on linear & multilinear interpolation-based data augmentation for"
        " whole slide image classification",
        "arXiv:2311.03052",
        2023,
    ),
    ("grid_transforms", "generated", "balancing"): Paper(
        "Brancati and Frucci",
        "Improving breast tumor multi-classification from high-resolution histological images"
        " with the integration of feature space data augmentation",
        "Information",
        2024,
    ),
    ("psemix",): Paper(
        "Liu et al.",
        "Pseudo-bag Mixup augmentation for multiple instance learning-based whole slide image"
        " classification",
        "IEEE Transactions on Medical Imaging",
        2024,
    ),
    ("remix",): Paper(
        "Yang et al.",
        "ReMix: a general and efficient framework for multiple instance learning based whole "
        "slide image classification",
        "MICCAI",
        2022,
    ),
    ("macenko",): Paper(
        "Macenko et al.",
        "A method for normalizing histology slides for quantitative analysis",
        "ISBI",
        2009,
    ),
    ("reinhard",): Paper(
        "Reinhard et al.",
        "Color transfer between images",
        "IEEE Computer Graphics and Applications",
        2001,
    ),
    ("vahadane",): Paper(
        "Vahadane et al.",
        "Structure-preserving color normalization and sparse stain separation for "
        "histological images",
        "IEEE Transactions on Medical Imaging",
        2016,
    ),
    ("simclr",): Paper(
        "Chen et al.",
        "A simple framework for contrastive learning of visual representations",
        "ICML",
        2020,
    ),
    ("phikon",): Paper(
        "Filiot et al.",
        "Scaling self-supervised learning for histopathology with masked image modeling",
        "medRxiv",
        2023,
    ),
    ("corrected t",): Paper(
        "Nadeau and Bengio", "Inference for the generalization error", "Machine Learning", 2003
    ),
}
PAPERS = {name: paper for names, paper in _BY_NAMES.items() for name in names}
