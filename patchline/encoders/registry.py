"""The one place that says which encoder runs a model."""

import functools

from patchline.encoders import adapter
from patchline.encoders.models import embedding_gemma, vit
from patchline.encoders.models.vit_variants import VARIANTS, Variant
from patchline.encoders.spec import Architecture


def _vit(variant: Variant) -> Architecture:
    return Architecture(
        f"patchline's packed vision transformer ({variant.name})",
        functools.partial(vit.build, variant),
        functools.partial(vit.feature_size, variant),
    )


# The keys are values of `model_type` in config.json.
ARCHITECTURES = {
    "embedding_gemma2": Architecture(
        "patchline's packed EmbeddingGemma 2, on the 3D QK-norm path",
        embedding_gemma.build,
        embedding_gemma.feature_size,
    ),
    **{model_type: _vit(variant) for model_type, variant in VARIANTS.items()},
}


def find_architecture(model_type: str) -> Architecture:
    """Return the packed encoder for a model type, or the transformers adapter if it has none."""
    fallback = Architecture(f"the transformers adapter ({model_type})", adapter.build, adapter.feature_size)
    return ARCHITECTURES.get(model_type, fallback)
