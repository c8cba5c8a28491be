# yaml-language-server: $schema=schema.json
# What it takes to filter captioned images, in one pass. `siglip_match_score` says how well a caption fits,
# `siglip_top_label` what kind of picture it is, and `dino` finds near duplicates.
source: ${CAPTIONED} # a CSV or Parquet file, or tar shards
models:
  siglip:
    name: google/siglip2-base-patch16-224
    features:
      match: ${CAPTION_COLUMN:-caption} # txt in WebDataset shards
      classes: [a photo., a drawing., a screenshot., a scanned document., a logo.]
  dino: facebook/dinov2-small
features:
  dtype: float16
output: ${OUT:-../features/curation}
