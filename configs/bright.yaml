# Feature-space augmentation of grid feature maps on the BRIGHT breast slides: both tasks, the
# paper's four arms and an unaugmented one. CHOSEN marks what the paper leaves open.
#
# The table has a row per slide with its patient, its subtype, and its part of the challenge's split.
# The BRACS workbook has this form, but puts patient 67 in two parts, and is refused until you move them.
name: bright
output: ../runs/bright

datasets:
  three-classes:
    labels: ../data/bright/labels.xlsx
    slides: ../data/bright/slides
    columns: {label: WSI label}
    label_map:
      {PB: non-cancerous, UDH: non-cancerous, ADH: pre-cancerous, FEA: pre-cancerous,
       DCIS: cancerous, IC: cancerous, N: null}
  six-classes:
    labels: ../data/bright/labels.xlsx
    slides: ../data/bright/slides
    columns: {label: WSI label}
    label_map: {PB: PB, UDH: UDH, ADH: ADH, FEA: FEA, DCIS: DCIS, IC: IC, N: null}

# CHOSEN: any tile that is a tenth tissue. The other cells of a map hold zeros.
tiling: {mpp: 4, size: 224, min_tissue: 0.1} # 2.5x
stains: [macenko] # CHOSEN: the method
encoders: [resnet34.tv_in1k]
models: [grid_attention]

augmentations:
  # CHOSEN: the unaugmented arm repeats slides, so that it takes as many steps as the full ones.
  - {name: balancing, alias: unaugmented, transforms: false, versions: 20}
  - {name: balancing, alias: transforms, unnormalised: true}
  - name: balancing
    alias: cGAN
    transforms: false
    unnormalised: true
    # CHOSEN: the networks, their anchoring and grain, and resampling maps rather than slides.
    gan: {kind: conditional, size: 32, epochs: 1000, lr: 1.0e-6, batch_size: 64}
  - name: balancing
    alias: transforms + GAN per class
    unnormalised: true
    gan: {kind: per_class, size: 32, epochs: 1000, lr: 1.0e-6, batch_size: 64}
  - name: balancing
    alias: transforms + cGAN
    unnormalised: true
    gan: {kind: conditional, size: 32, epochs: 1000, lr: 1.0e-6, batch_size: 64}

splits: {scheme: column, column: Set}

training: # CHOSEN: the epoch of lowest validation loss is scored
  epochs: 100
  batch_size: 8
  optimizer: adamw
  lr: 1.0e-4
  weight_decay: 1.0e-5
  schedule: cosine # CHOSEN: the shape of the annealing
  restart_every: 6
  standardize: false

analysis: {metric: macro_f1, baseline_augmentation: unaugmented}
