"""Small models of each type that demur supports, and synthetic data for them."""

import json
import warnings

import numpy as np
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from demur.demo.synthetic import ID_CLASSES

CLASSES = sorted(ID_CLASSES)
CLASS_CENTERS = np.random.default_rng(7).normal(size=(8, 40))


def make_embeddings(count, seed, class_indices=(0, 1, 2)):
    """Return (count, 40) embeddings and their labels. Class indices 3 and 4 are OOD classes."""
    rng = np.random.default_rng(seed)
    labels = np.resize(class_indices, count)
    embeddings = (CLASS_CENTERS[labels] + 0.6 * rng.normal(size=(count, 40))).astype(np.float32)
    return embeddings, [[*CLASSES, "new", "newer"][label] for label in labels]


def make_volumes(count, seed, shape=None, noise=0.05):
    """Return a Dataset of MONAI-style dictionaries, each a noisy sphere and its mask. Shapes vary by default."""
    rng, entries = np.random.default_rng(seed), []
    for _ in range(count):
        volume_shape = shape or tuple(4 * rng.integers(3, 5, 3))
        coordinates = np.stack(np.meshgrid(*(np.linspace(-1, 1, side) for side in volume_shape), indexing="ij"))
        mask = np.linalg.norm(coordinates - rng.uniform(-0.2, 0.2, (3, 1, 1, 1)), axis=0) < rng.uniform(0.4, 0.7)
        image = mask + noise * rng.normal(size=volume_shape)
        entries.append({"image": torch.tensor(image[None]).float(), "label": torch.tensor(mask[None]).long()})
    return ListDataset(entries)


class ListDataset(torch.utils.data.Dataset):
    def __init__(self, entries):
        self.entries = entries

    def __len__(self):
        return len(self.entries)

    def __getitem__(self, index):
        return self.entries[index]


def build_unet(spatial_dims, in_channels=1):
    from monai.networks.nets import UNet

    torch.manual_seed(0)
    return UNet(spatial_dims, in_channels, 2, (4, 8, 12), (2, 2), num_res_units=1).eval()


def build_3d_classifier():
    torch.manual_seed(0)
    layers = [nn.Conv3d(1, 6, 3, 2, 1), nn.BatchNorm3d(6), nn.ReLU(), nn.Conv3d(6, 10, 3, 2, 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(10, 2)).eval()


def write_onnx(model, path, shape=(3, 32, 32), dtype=torch.float32, batch_size=None, dynamic_axes=(0,)):
    """Export `model` to `path`, and return the path as a string. With `batch_size`, the input shape is static."""
    example = torch.zeros(batch_size or 2, *shape, dtype=dtype)  # torch.export treats a dimension of 1 as static
    dynamic_shapes = None if batch_size else (dict.fromkeys(dynamic_axes, torch.export.Dim.DYNAMIC),)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model.eval(), (example,), path, dynamic_shapes=dynamic_shapes, verbose=False, external_data=False
        )
    return str(path)


def write_transformers_model(directory, class_names=CLASSES, kind="ViT", **processor_config):
    """Save a randomly initialized ViT or ResNet classifier, and return it with its image processor."""
    import transformers

    torch.manual_seed(0)
    dimensions = {
        "ViT": {"image_size": 32, "patch_size": 8, "hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2},
        "ResNet": {"embedding_size": 8, "hidden_sizes": [16, 24], "depths": [2, 2]},
    }[kind] | ({"intermediate_size": 48} if kind == "ViT" else {})
    config = getattr(transformers, f"{kind}Config")(**dimensions, id2label=dict(enumerate(class_names)))
    model = transformers.AutoModelForImageClassification.from_config(config).eval()
    model.save_pretrained(directory)
    default_config = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    (directory / "preprocessor_config.json").write_text(json.dumps(processor_config or default_config))
    return model, transformers.AutoImageProcessor.from_pretrained(directory)


def write_timm_model(directory, **unlisted_args):
    """Save a ViT in timm's Hub format, and return it with its transform. config.json omits `unlisted_args`."""
    torch.manual_seed(0)
    model_args = {"img_size": 32, "patch_size": 8, "depth": 3, "embed_dim": 24, "num_heads": 2}
    model = timm.create_model("vit_small_patch16_224", num_classes=3, **model_args, **unlisted_args).eval()
    data_config = {"input_size": [3, 32, 32], "crop_pct": 0.8, "interpolation": "bicubic", "mean": [0.7, 0.5, 0.7]}
    config = {"architecture": "vit_small_patch16_224", "num_classes": 3, "model_args": model_args}
    config |= {"pretrained_cfg": data_config | {"std": [0.2] * 3}, "label_names": CLASSES}
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), directory / "model.safetensors")
    return model, timm.data.create_transform(**config["pretrained_cfg"])
