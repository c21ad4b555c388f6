# The MixUp-MIL study (Gadermayr et al.): ten settings × two encoders × two DSMIL settings × five
# arms × 32 splits = 6,400 runs. CHOSEN marks what the paper leaves open.
#
# Each label table has slide_id, patient_id and label. Give a patient the same id in `frozen` and
# `paraffin`. The thyroid slides have to be in a format that OpenSlide reads.
name: mixup-mil
output: ../runs/mixup-mil

datasets:
  frozen:
    labels: ../data/thyroid/frozen.csv
    slides: ../data/thyroid/frozen
    tiling: {mpp: 0.345, random: 1024}
  paraffin:
    labels: ../data/thyroid/paraffin.csv
    slides: ../data/thyroid/paraffin
    tiling: {mpp: 0.345, random: 1024}
  all: {of: [frozen, paraffin], stains: [none]} # CHOSEN: split by patient
  camelyon:
    labels: ../data/camelyon17/labels.csv
    slides: ../data/camelyon17/slides
    stains: [none]
    tiling: {random: 2048, min_entropy: 4} # CHOSEN: the entropy threshold
  camelyon-T64: {of: camelyon, max_train_per_class: 64}
  camelyon-T32: {of: camelyon, max_train_per_class: 32}
  camelyon-T16: {of: camelyon, max_train_per_class: 16}
  camelyon-P512: {of: camelyon, max_tiles: 512}

tiling:
  mpp: 0.5 # CHOSEN, for Camelyon
  size: 256
  tissue: green # CHOSEN: Otsu's threshold
  min_tissue: 0.75

stains:
  - none
  # CHOSEN: the mean of the stain vectors itself, not the tile nearest to it. The thyroid slides
  # are embedded again for each of the 32 splits.
  - {name: vahadane, reference: training}

encoders:
  - {name: resnet18.tv_in1k, alias: imagenet}
  - name: resnet18
    alias: simclr
    # CHOSEN: the whole recipe, after DSMIL's, with a batch that fits one card and a rate to suit.
    args: {norm_layer: instancenorm}
    mean: [0, 0, 0]
    std: [1, 1, 1]
    simclr:
      # The paper trains on its Camelyon slides. These have to be others, such as Camelyon16's,
      # because milbench lets no encoder see a slide that is tested on.
      slides: ../data/camelyon16
      epochs: 100
      batch_size: 512
      lr: 3.0e-4

models:
  # CHOSEN: the streams' weights, and the linear query of DSMIL's paper.
  - {name: dsmil, alias: embedding-based, query: linear, instance_weight: 0}
  - {name: dsmil, alias: dual-stream, query: linear, instance_weight: 0.5}

augmentations: # CHOSEN: beta, the share of bags that are mixed, is 1
  - none
  - {name: inter_mixup, alias: inter V1, pairs: same_class}
  - {name: inter_mixup, alias: inter V2, pairs: any}
  - {name: intra_mixup, alias: intra linear, kind: linear}
  - {name: intra_mixup, alias: intra multilinear, kind: multilinear}

# CHOSEN: stratified, with no validation part, so the last epoch is scored.
splits: {scheme: holdout, test: 0.2, repeats: 32}

training:
  epochs: 200
  lr: 2.0e-4
  standardize: false
  # CHOSEN: the rest of the optimiser, as in DSMIL's code of 2022.
  betas: [0.5, 0.9]
  weight_decay: 5.0e-3
  schedule: cosine
  min_lr: 5.0e-6

analysis: {metric: accuracy, distances: true}
