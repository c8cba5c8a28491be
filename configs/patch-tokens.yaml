# yaml-language-server: $schema=schema.json
# DINOv2's token for every patch, for segmentation or matching.
source: ${PHOTOS:-../samples}
model: facebook/dinov2-small
features:
  pooling: tokens
  dtype: float16
output: ${OUT:-../features/patch-tokens}
