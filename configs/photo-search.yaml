# yaml-language-server: $schema=schema.json
# A photo library for text search. Run it again after adding photos, and then: patchline search OUT "a red kite"
source: ${PHOTOS:-../samples}
model: google/siglip2-base-patch16-224
output: ${OUT:-../features/photo-search}
features:
  dtype: float16
