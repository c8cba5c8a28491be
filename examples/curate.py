"""Embed a folder of class folders, filter the features in DuckDB, and fine-tune on the images that are kept.

python examples/curate.py digits/train curated/
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import duckdb
import torch
from transformers import AutoModelForImageClassification

import patchline

# An image that is nearer to the centre of another class than to that of its own may have the wrong label.
KEEP = """
with coordinates as (
    select label, unnest(embedding) as value, generate_subscripts(embedding, 1) as axis from features
), means as (
    select label, axis, avg(value) as value from coordinates where label is not null group by all
), centres as (
    select label, list(value order by axis) as centre from means group by label
)
select id from features cross join centres
group by id, features.label
having arg_max(centres.label, list_cosine_similarity(embedding, centre)) = features.label
"""


def main(arguments: Sequence[str] | None = None) -> torch.nn.Module:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    options = parser.parse_args(arguments)

    # A second run embeds only new files, so trying another filter costs little.
    features = options.output / "features"
    report = patchline.embed(options.data, features, model=options.model, settings={"loader.labels": "folders"})

    kept = options.output / "kept.parquet"
    with duckdb.connect() as database:
        database.read_parquet(str(features / "*.parquet")).query("features", KEEP).write_parquet(str(kept))

    subset = patchline.open_source(options.data, include=kept)
    train = patchline.Loader(subset, options.model, batch_size=options.batch_size, labels="folders", shuffle=True)
    torch.manual_seed(0)
    model = AutoModelForImageClassification.from_pretrained(
        options.model, num_labels=len(train.classes), ignore_mismatched_sizes=True
    ).to(train.device)
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate)

    for epoch in range(options.epochs):
        losses = []
        images = 0
        for batch in train:
            loss = model(**batch.to_hf(), labels=batch.labels).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
            images += len(batch)
        print(f"epoch {epoch}: loss {torch.stack(losses).mean():.3f} on {images} of {report.embedded} images")
    return model


if __name__ == "__main__":
    main()
