# yaml-language-server: $schema=schema.json
# Compact EmbeddingGemma 2 features of WebDataset shards, with one worker for each GPU of this machine.
source: ${SHARDS} # such as s3://bucket/train-{000..127}.tar
model: google/embeddinggemma-2
processor:
  max_soft_tokens: 70
features:
  dim: 256
  dtype: float16
output: ${OUT:-../features/shards}
run:
  ray: local
