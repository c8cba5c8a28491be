"""Models that turn a `Batch` into features.

`load` resolves a model and a job's settings into an `EncoderSpec`. `registry` picks the `Architecture` that builds an
`Encoder` from it: a packed one from `models`, or an adapter that runs the model's own library. `custom` wraps a module
of the user's own.

One packed encoder, `models.vit`, serves all plain vision transformers. It is built from a `Blueprint`, which joins a
family's weight names and arithmetic (`Variant`) with one checkpoint's sizes (`VitConfig`).
"""
