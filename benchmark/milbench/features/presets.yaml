# Published encoders, by the name that a study file uses.
#
# A preset with an `architecture` is built by timm from this file alone. One without is a
# transformers model, built from the config.json beside its weights.
# It is made for tiles of `tile` pixels (256 unless given) at `mpp` microns per pixel (0.5).
# `input_size` (224 unless given) is what the network sees of the central share `crop` of a tile.
# `licence` and `gated` are second-hand: the model card decides.

uni:
  summary: UNI, ViT-L/16
  repository: MahmoodLab/UNI
  architecture: vit_large_patch16_224
  args: {init_values: 1.0e-5, dynamic_img_size: true}
  interpolation: bilinear
  width: 1024
  licence: CC BY-NC-ND 4.0
  gated: true

uni2-h:
  summary: UNI2-h, ViT-H/14
  repository: MahmoodLab/UNI2-h
  architecture: vit_giant_patch14_224
  args:
    depth: 24
    num_heads: 24
    embed_dim: 1536
    mlp_ratio: 5.33334
    mlp_layer: SwiGLUPacked
    act_layer: silu
    init_values: 1.0e-5
    no_embed_class: true
    reg_tokens: 8
    dynamic_img_size: true
  interpolation: bilinear
  width: 1536
  licence: CC BY-NC-ND 4.0
  gated: true

virchow2:
  summary: Virchow2, ViT-H/14
  repository: paige-ai/Virchow2
  architecture: vit_huge_patch14_224
  args:
    mlp_ratio: 5.3375
    mlp_layer: SwiGLUPacked
    act_layer: silu
    init_values: 1.0e-5
    reg_tokens: 4
    dynamic_img_size: true
  tile: 224
  pooling: class+mean
  width: 2560
  licence: CC BY-NC-ND 4.0
  gated: true

h-optimus-0: &h-optimus
  summary: H-optimus-0, ViT-g/14
  repository: bioptimus/H-optimus-0
  architecture: vit_giant_patch14_reg4_dinov2
  args: {img_size: 224, init_values: 1.0e-5, dynamic_img_size: true}
  mean: [0.707223, 0.578729, 0.703617]
  std: [0.211883, 0.230117, 0.177517]
  tile: 224
  interpolation: bilinear
  width: 1536
  licence: Apache 2.0
  gated: true

h-optimus-1:
  <<: *h-optimus
  summary: H-optimus-1, ViT-g/14
  repository: bioptimus/H-optimus-1
  licence: CC BY-NC-ND 4.0

prov-gigapath:
  summary: Prov-GigaPath's tile encoder, ViT-g/16
  repository: prov-gigapath/prov-gigapath
  architecture: vit_giant_patch14_dinov2
  args: {img_size: 224, patch_size: 16, mlp_ratio: 5.33334, dynamic_img_size: true}
  crop: 0.875
  width: 1536
  licence: Apache 2.0, with conditions of use
  gated: true

phikon: &phikon
  summary: Phikon, ViT-B/16
  repository: owkin/phikon
  tile: 224
  interpolation: bilinear
  width: 768
  licence: Owkin's non-commercial licence

phikon-v2:
  <<: *phikon
  summary: Phikon-v2, ViT-L/16
  repository: owkin/phikon-v2
  width: 1024

lunit-dino-s16: &lunit
  summary: Lunit's DINO, ViT-S/16, from a third party's copy
  repository: 1aurent/vit_small_patch16_224.lunit_dino
  architecture: vit_small_patch16_224
  args: {dynamic_img_size: true}
  mean: [0.70322989, 0.53606487, 0.66096631]
  std: [0.21716536, 0.26081574, 0.20723464]
  tile: 224
  width: 384
  licence: Lunit's non-commercial licence

lunit-dino-s8:
  <<: *lunit
  summary: Lunit's DINO, ViT-S/8, from a third party's copy
  repository: 1aurent/vit_small_patch8_224.lunit_dino
  architecture: vit_small_patch8_224

kaiko-s16: &kaiko
  summary: kaiko.ai's ViT-S/16, from a third party's copy
  repository: 1aurent/vit_small_patch16_224.kaiko_ai_towards_large_pathology_fms
  architecture: vit_small_patch16_224
  args: {dynamic_img_size: true}
  mean: [0.5, 0.5, 0.5]
  std: [0.5, 0.5, 0.5]
  interpolation: bilinear
  width: 384
  licence: Kaiko Non-Commercial Public License

kaiko-s8:
  <<: *kaiko
  summary: kaiko.ai's ViT-S/8, from a third party's copy
  repository: 1aurent/vit_small_patch8_224.kaiko_ai_towards_large_pathology_fms
  architecture: vit_small_patch8_224

kaiko-b16:
  <<: *kaiko
  summary: kaiko.ai's ViT-B/16, from a third party's copy
  repository: 1aurent/vit_base_patch16_224.kaiko_ai_towards_large_pathology_fms
  architecture: vit_base_patch16_224
  width: 768

kaiko-b8:
  <<: *kaiko
  summary: kaiko.ai's ViT-B/8, from a third party's copy
  repository: 1aurent/vit_base_patch8_224.kaiko_ai_towards_large_pathology_fms
  architecture: vit_base_patch8_224
  width: 768

kaiko-l14:
  <<: *kaiko
  summary: kaiko.ai's ViT-L/14, from a third party's copy
  repository: 1aurent/vit_large_patch14_reg4_dinov2.kaiko_ai_towards_large_pathology_fms
  architecture: vit_large_patch14_reg4_dinov2
  args: {img_size: 518, dynamic_img_size: true}
  width: 1024

resnet50-truncated:
  summary: an ImageNet ResNet50 without its last stage, as in CLAM
  repository: timm/resnet50.tv_in1k
  architecture: resnet50.tv_in1k
  args: {features_only: true, out_indices: [3]}
  interpolation: bilinear
  pooling: mean
  width: 1024
  licence: BSD 3-Clause
