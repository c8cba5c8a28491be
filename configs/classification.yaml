# yaml-language-server: $schema=schema.json
# Class folders. `Loader.from_config` trains on them; `patchline run` extracts their features, with no augmentation.
source: ${CLASSES}
model: facebook/dinov2-small
loader:
  batch_size: 128
  labels: folders
  shuffle: true
  augment:
    crop: true
    flip: true
    policy: trivialaugment
output: ${OUT:-../features/classification}
