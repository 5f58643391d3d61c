"""A small CNN that represents a user's classifier, and the torchvision data loading that goes with it."""

from itertools import pairwise

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class TinyCNN(nn.Module):
    """Three convolutional stages and a linear head. Its attribute names are keys in the frozen guard files."""

    def __init__(self, output_count=3):
        super().__init__()
        widths = (3, 12, 16, 24)
        self.stages = nn.Sequential()
        for in_channels, out_channels in pairwise(widths):
            conv = nn.Conv2d(in_channels, out_channels, 3, 2, 1, bias=False)
            self.stages.append(nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)))
        self.fc = nn.Linear(widths[-1], output_count)

    def forward_features(self, images):
        return self.stages(images).mean((2, 3))

    def forward(self, images):
        return self.fc(self.forward_features(images))


def build_dataset(directory):
    return ImageFolder(directory, transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)]))


def load_tensors(directory):
    """Return all normalized (N, 3, H, W) images in `directory`, and their (N,) labels."""
    dataset = build_dataset(directory)
    return next(iter(DataLoader(dataset, len(dataset))))


def train_on_tensors(images, labels, steps):
    """Return a new `TinyCNN` in evaluation mode, after `steps` full-batch Adam steps."""
    model = TinyCNN()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model.eval()


def train_tiny_model(directory, steps=60, labels=None):
    """Return a seeded `TinyCNN` trained on `directory`. `labels` overrides the true labels."""
    torch.manual_seed(0)
    images, true_labels = load_tensors(directory)
    return train_on_tensors(images, true_labels if labels is None else labels, steps)
