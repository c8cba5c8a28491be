"""Adapt a backbone to unlabelled images by DINO's self-distillation, on two global and eight local views of each.

python examples/dino.py photos/
"""

import argparse
import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel

import patchline

PROTOTYPES = 4096
STUDENT_TEMPERATURE, TEACHER_TEMPERATURE = 0.1, 0.04
TEACHER_MOMENTUM, CENTRE_MOMENTUM = 0.996, 0.9


def multi_crop(global_size: int, local_size: int) -> dict[str, object]:
    """DINO's augmentation. Its two global views differ in their blur and solarising."""
    colours = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.2, "hue": 0.1, "jitter_probability": 0.8}
    views = [
        {"size": global_size, "crop_scale": (0.32, 1.0), "blur": 1.0},
        {"size": global_size, "crop_scale": (0.32, 1.0), "blur": 0.1, "solarize": 0.2},
        {"size": local_size, "crop_scale": (0.05, 0.32), "blur": 0.5, "count": 8},
    ]
    return {"flip": True, **colours, "grayscale": 0.2, "views": views}


class Network(nn.Module):
    """A backbone, and a head that gives the cosine of an image to each prototype."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.backbone = AutoModel.from_pretrained(name)
        self.head = nn.Sequential(nn.Linear(self.backbone.config.hidden_size, 1024), nn.GELU(), nn.Linear(1024, 256))
        self.prototypes = nn.Parameter(torch.randn(PROTOTYPES, 256))

    def forward(self, views: list[patchline.Batch]) -> Tensor:
        """Scores `[views, images, prototypes]`, for views of one size."""
        pixel_values = torch.cat([view.to_hf()["pixel_values"] for view in views])
        features = self.head(self.backbone(pixel_values).last_hidden_state[:, 0])
        return F.linear(F.normalize(features), F.normalize(self.prototypes)).unflatten(0, (len(views), -1))


def distillation_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """The cross-entropy from each of the teacher's views to each other view of the student's."""
    targets = (teacher / TEACHER_TEMPERATURE).softmax(-1)
    pairs = -torch.einsum("tip,sip->tsi", targets, (student / STUDENT_TEMPERATURE).log_softmax(-1)).mean(-1)
    return pairs[~torch.eye(*pairs.shape, dtype=torch.bool, device=pairs.device)].mean()


def main(arguments: list[str] | None = None) -> nn.Module:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--sizes", type=int, nargs=2, default=[224, 98], help="of the global and the local views")
    options = parser.parse_args(arguments)

    augment = multi_crop(*options.sizes)
    loader = patchline.Loader(options.data, options.model, batch_size=options.batch_size, shuffle=True, augment=augment)
    torch.manual_seed(0)
    student = Network(options.model).to(loader.device).train()
    teacher = copy.deepcopy(student).requires_grad_(False).eval()
    optimizer = torch.optim.AdamW(student.parameters(), options.learning_rate)
    centre = torch.zeros(PROTOTYPES, device=loader.device)

    for epoch in range(options.epochs):
        for batch in loader:
            large, small = batch.views[:2], batch.views[2:]
            targets = teacher(large)
            loss = distillation_loss(torch.cat([student(large), student(small)]), targets - centre)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            centre.lerp_(targets.mean((0, 1)), 1 - CENTRE_MOMENTUM)
            for averaged, trained in zip(teacher.parameters(), student.parameters(), strict=True):
                averaged.lerp_(trained.detach(), 1 - TEACHER_MOMENTUM)
        print(f"epoch {epoch}: loss {loss.item():.3f}")
    return teacher.backbone


if __name__ == "__main__":
    main()
