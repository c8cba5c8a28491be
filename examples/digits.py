"""Save scikit-learn's handwritten digits as class folders of PNG files: `python examples/digits.py digits/`.

The digits are from the UCI Machine Learning Repository, by E. Alpaydin and C. Kaynak (CC BY 4.0).
"""

import sys
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits


def save_digits(folder: Path, count: int | None = None) -> Path:
    """Every third goes to `val/`, and the rest to `train/`."""
    digits = load_digits()
    for index, (pixels, label) in enumerate(zip(digits.images[:count], digits.target[:count], strict=True)):
        path = folder / ("train" if index % 3 else "val") / str(label) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * (255 / 16)).round().astype("uint8")).save(path)
    return folder


if __name__ == "__main__":
    save_digits(Path(sys.argv[1]))
