"""transformers and timm models, loaded from a local directory or from the Hugging Face Hub."""

import json

import numpy as np
import pytest
import torch
from model_factory import CLASSES, write_timm_model, write_transformers_model
from PIL import Image
from timm.layers import SwiGLUPacked

import demur
from demur import DemurError
from demur.io.reader import read_frames
from demur.io.records import Item
from demur.models.extractor import ModelRequest
from demur.models.registry import open_extractor
from demur.models.torch.hub import build_transformers_model
from demur.quantization.synthetic import generate_synthetic_images

IMAGE = Image.fromarray(generate_synthetic_images(6, (90, 70), 3)[-1])


def open_classifier(name):
    return open_extractor(ModelRequest(name, is_backbone=False))


def open_backbone(name):
    return open_extractor(ModelRequest(name, is_backbone=True))


def extract_feature(extractor, image, feature_name):
    pixels = next(read_frames(Item("", image), extractor.preprocessing)).pixels
    session = extractor.create_session({feature_name}, torch.device("cpu"), "fp32")
    with torch.no_grad():
        return session(torch.tensor(pixels[None]))[feature_name]


@pytest.mark.parametrize(
    "processor_config",
    [
        {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}, "crop_pct": 0.8},
        {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 40}, "crop_size": 32, "resample": 3},
        {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 48}, "do_normalize": False},
    ],
    ids=lambda config: config["image_processor_type"],
)
def test_preprocessing_matches_image_processor(processor_config, tmp_path):
    _, processor = write_transformers_model(tmp_path, kind="ResNet", **processor_config)
    preprocessing = open_classifier(f"hf:{tmp_path}").preprocessing
    expected = processor(IMAGE, return_tensors="pt")["pixel_values"][0].permute(1, 2, 0).numpy()
    assert np.abs(preprocessing.to_pixel_values(expected) - preprocessing.transform_image(IMAGE)).mean() < 0.6


def test_config_labels_set_logit_order(cell_images, tmp_path):
    write_transformers_model(tmp_path, class_names=CLASSES[::-1])
    assert demur.fit(cell_images / "val", model=f"hf:{tmp_path}", unseen=True).classes == CLASSES[::-1]


def test_remote_code_is_not_executed(tmp_path):
    write_transformers_model(tmp_path)
    marker_path = tmp_path / "executed"
    (tmp_path / "custom.py").write_text(f"open({str(marker_path)!r}, 'w')\nclass Config: pass\nclass Model: pass\n")
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(DemurError, match="never runs"):
        open_backbone(f"hf:{tmp_path}")
    assert not marker_path.exists()


def test_missing_head_and_wrong_library_are_rejected(tmp_path):
    model, _ = write_transformers_model(tmp_path)
    model.vit.save_pretrained(tmp_path)
    with pytest.raises(DemurError, match=r"no weights for classifier.*backbone"):
        open_classifier(f"hf:{tmp_path}")
    with pytest.raises(DemurError, match="not a timm model"):
        open_backbone(f"hf-hub:{tmp_path}")


def test_unlisted_timm_args_are_inferred_from_weights(tmp_path):
    model, transform = write_timm_model(tmp_path, init_values=0.5, mlp_layer=SwiGLUPacked, act_layer=torch.nn.SiLU)
    classifier, backbone = open_classifier(f"hf-hub:{tmp_path}"), open_backbone(f"hf-hub:{tmp_path}")
    expected_logits = model(transform(IMAGE)[None])
    torch.testing.assert_close(extract_feature(classifier, IMAGE, "logits"), expected_logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        extract_feature(classifier, IMAGE, "pooled_features"), extract_feature(backbone, IMAGE, "pooled_features")
    )


def test_models_load_by_repository_id(real_data_directory):
    import transformers

    image, repository = Image.open(real_data_directory / "full_size" / "ISIC_0034695.jpg"), "microsoft/resnet-50"
    inputs = transformers.AutoImageProcessor.from_pretrained(repository)(image, return_tensors="pt")
    expected = transformers.AutoModelForImageClassification.from_pretrained(repository)(**inputs).logits
    actual = extract_feature(open_classifier(f"hf:{repository}"), image, "logits")
    torch.testing.assert_close(actual.softmax(1), expected.softmax(1), atol=0.02, rtol=0)
    from_hub, from_registry = open_backbone("hf-hub:timm/resnet18.a1_in1k"), open_backbone("resnet18.a1_in1k")
    torch.testing.assert_close(from_hub.get_tensors(), from_registry.get_tensors())


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_configured_hub_kernel_is_never_requested(key, tmp_path, monkeypatch):
    write_transformers_model(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {key: "someone/kernel"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    implementations = []

    def record_implementation(implementation):
        implementations.append(implementation)
        return False  # so that a regression fails the assertion below, and downloads nothing

    monkeypatch.setattr("transformers.modeling_utils.is_kernel", record_implementation)
    open_extractor(ModelRequest(f"hf:{tmp_path}", False))
    build_transformers_model(config, is_classifier=True)  # as when a guard file is loaded
    assert implementations
    assert "someone/kernel" not in implementations
