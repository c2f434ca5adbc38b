"""A PaliGemma answer, and a random mask decoder with PyTorch's result for it."""

import numpy as np
import torch
from torch import nn

from helpers.vision import picture

CAT, CAT_BOX = "<loc0341><loc0000><loc1023><loc0682>", (0, 40, 200, 120)
CODES = list(range(5, 128, 8))
MASK = "".join(f"<seg{code:03}>" for code in CODES)
IMAGE = picture(300, 120)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        wide = [nn.Conv2d(128, 128, size, padding=size // 2) for size in (3, 3, 1)]
        self.net = nn.Sequential(wide[0], nn.ReLU(), wide[1], nn.ReLU(), wide[2])

    def forward(self, x):
        return x + self.net(x)


def write_mask_decoder(path):
    """The path of random weights in the layout of vae-oid.npz, and PyTorch's logits for CODES."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(512, 128, 1), nn.ReLU(), Residual(), Residual()]
    for inputs, outputs in [(128, 128), (128, 64), (64, 32), (32, 16)]:
        layers += [nn.ConvTranspose2d(inputs, outputs, 4, 2, 1), nn.ReLU()]
    network, codebook = nn.Sequential(*layers, nn.Conv2d(16, 1, 1)), torch.randn(128, 512) * 30
    with torch.no_grad():
        grid = codebook[CODES].reshape(1, 4, 4, 512).permute(0, 3, 1, 2)
        network[-1].bias -= network(grid).mean()
        logits = network(grid)
    arrays = {f"decoder.{name}": value.numpy() for name, value in network.state_dict().items()}
    np.savez(path, **arrays, **{"_vq_vae._embedding": codebook})
    return path, logits
