"""What the first release put into its keys and manifests. Nothing here may ever change.

Its output folders keep their keys because these spellings and lists of options stand still,
wherever the classes move and whatever options they gain.
"""

# What each built-in goes by in a key. These are labels now, and are never imported.
LABELS = {
    "abmil": "milbench.models.abmil:ABMIL",
    "acmil": "milbench.models.acmil:ACMIL",
    "chowder": "milbench.models.chowder:Chowder",
    "clam_mb": "milbench.models.clam:MultiBranchCLAM",
    "clam_sb": "milbench.models.clam:SingleBranchCLAM",
    "dsmil": "milbench.models.dsmil:DSMIL",
    "dtfd": "milbench.models.dtfd:DTFD",
    "grid_attention": "milbench.models.grid_attention:GridAttention",
    "ilra": "milbench.models.ilra:ILRA",
    "max": "milbench.models.max:MaxPool",
    "mean": "milbench.models.mean:MeanPool",
    "rrt": "milbench.models.rrt:RRT",
    "tile_vote": "milbench.models.tile_vote:TileVote",
    "transmil": "milbench.models.transmil:TransMIL",
    "wikg": "milbench.models.wikg:WiKG",
    "balancing": "milbench.augment.balancing:Balancing",
    "chain": "milbench.augment.chain:Chain",
    "generated": "milbench.augment.generated:Generated",
    "grid_transforms": "milbench.augment.grid_transforms:GridTransforms",
    "inter_mixup": "milbench.augment.mixup:InterMixUp",
    "intra_mixup": "milbench.augment.mixup:IntraMixUp",
    "noise": "milbench.augment.noise:Noise",
    "none": "milbench.augment.base:Unchanged",
    "psemix": "milbench.augment.psemix:PseMix",
    "random_sampling": "milbench.augment.sampling:RandomSampling",
    "remix": "milbench.augment.remix:ReMix",
    "selective_sampling": "milbench.augment.sampling:SelectiveSampling",
    "timm": "milbench.features.encoder:TimmEncoder",
    "transformers": "milbench.features.transformers_encoder:TransformersEncoder",
}

# The options that a key holds even at their defaults: by a built-in's name, or a settings class's.
OPTIONS = {
    "abmil": "gated width attention_width dropout",
    "acmil": "branches top mask_share",
    "chowder": "hidden extremes dropout",
    "clam_mb": "size dropout k bag_weight instance_loss subtyping",
    "clam_sb": "size dropout k bag_weight instance_loss subtyping",
    "dsmil": "query value instance_weight",
    "dtfd": "pseudo_bags distil",
    "grid_attention": "filters dropout",
    "ilra": "rank",
    "max": "pool",
    "rrt": "activation",
    "tile_vote": "top low high width",
    "wikg": "neighbours link_score dropout",
    "balancing": "transforms gan unnormalised versions",
    "chain": "steps",
    "generated": "share gan",
    "inter_mixup": "pairs beta pairing neighbours dominant",
    "intra_mixup": "kind beta pairing neighbours dominant",
    "noise": "sigma",
    "psemix": "pseudo_bags clusters alpha mix",
    "random_sampling": "keep",
    "remix": "mode centroids rate",
    "selective_sampling": "keep",
    "Training": (
        "epochs lr batch_size seeds optimizer betas weight_decay schedule min_lr restart_every "
        "patience max_tiles standardize members balanced_sampling class_weights head other_from "
        "select_top select_above"
    ),
    "Tiling": (
        "mpp size random min_tissue tissue green_threshold min_entropy tolerance coarser_slides "
        "artefacts crop colour_profile max_damaged"
    ),
    "Shortcuts": "precision decode",
    "SimCLR": (
        "slides start epochs batch_size lr weight_decay temperature jitter view_size "
        "tiles_per_slide mpp"
    ),
    "Gan": "kind size width epochs lr batch_size anchoring grain",
    "Decision": "combine keep_best calibration thresholds other other_quantile min_top_score",
    "timm": "architecture args",
    "transformers": "config",
}
