import numpy as np
import torch

from patchline import devices


def test_uploaded_bytes_are_whole_across_pieces(device, monkeypatch):
    monkeypatch.setattr(devices, "_PINNED_PIECE_BYTES", 1000)
    values = np.random.default_rng(0).integers(0, 256, 30_007, np.uint8)
    uploaded = devices.upload_bytes(values, torch.device(device))
    assert uploaded.device.type == device
    assert np.array_equal(uploaded.cpu().numpy(), values)
