"""A guard fitted on a Dataset preprocesses files exactly as the Dataset does, or rejects them."""

import json

import numpy as np
import onnx
import pytest
import timm.data
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tiny_model import MEAN, STD, load_tensors
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import demur
from demur import DemurError
from demur.data.image_options import ImageOptions
from demur.fitting.options import FitOptions
from demur.fitting.prepare import load_training_data
from demur.io.reader import read_frames
from demur.io.records import Item

LENGTHS = st.integers(8, 60)


@given(LENGTHS, LENGTHS, st.sampled_from([0, 24, 31, (25, 40)]), st.sampled_from([(24, 24), (17, 29)]), st.booleans())
def test_crop_from_matches_torchvision_resize_and_center_crop(height, width, crop_from, size, is_bicubic):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    method = v1.InterpolationMode.BICUBIC if is_bicubic else v1.InterpolationMode.BILINEAR
    expected = v1.CenterCrop(size)(v1.Resize(crop_from, method)(image) if crop_from else image)
    preprocessing = ImageOptions(size=size, crop_from=crop_from, interpolation=method.value).build_preprocessing({})
    np.testing.assert_array_equal(preprocessing.transform_image(image), expected)


@pytest.mark.parametrize(
    "options", [{"crop_from": 20}, {"crop_from": "40x20"}, {"crop_from": -1}, {"crop_from": 40, "resize": "pad"}]
)
def test_invalid_crop_from_is_rejected(fit_user_model_guard, options):
    with pytest.raises(DemurError, match="crop_from="):
        fit_user_model_guard(**options)


def test_crop_from_in_cli(run_cli, cell_images, tmp_path):
    options = "--size", 32, "--crop-from", 40
    backbone = "--backbone", "test_resnet", "--weights", "none", "--detectors", "energy"
    for command, epochs in (("fit", ()), ("train", ("--epochs", 1))):
        result = run_cli(command, cell_images / "val", "-o", tmp_path / command, *backbone, *options, *epochs)
        assert result.returncode == 0, result.stderr
        assert "crop from 40" in run_cli("info", tmp_path / command).stdout
    assert run_cli("preview", cell_images / "val", "-o", tmp_path / "a.png", *options).returncode == 0


def test_user_model_decodes_large_jpeg_at_full_resolution(fit_user_model_guard, tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8)).save(tmp_path / "a.jpg")
    preprocessing = fit_user_model_guard(detectors="energy").state.classifier.extractor.preprocessing
    frame = next(read_frames(Item("a.jpg", str(tmp_path / "a.jpg")), preprocessing))
    np.testing.assert_array_equal(frame.pixels, v1.Resize((32, 32))(Image.open(tmp_path / "a.jpg")))


@pytest.fixture(scope="module")
def non_square_images(cell_images, tmp_path_factory):
    root = tmp_path_factory.mktemp("non_square")
    for path in (cell_images / "val").glob("*/*"):
        (root / path.parent.name).mkdir(exist_ok=True)
        Image.open(path).resize((57, 44)).save(root / path.parent.name / path.name)
    return root


def infer_preprocessing(data, **keywords):
    options = FitOptions.from_keywords(keywords)
    request = options.build_model_request(None, None, load_training_data(data, options), is_backbone=False)
    return request.image_options.build_preprocessing({}, request.example)


def compose_after_crop(*steps):
    return v1.Compose([v1.Resize(40), v1.CenterCrop(32), *steps])


NORMALIZATION = v1.ToTensor(), v1.Normalize(MEAN, STD)
TRANSFORMS = {
    "v1": compose_after_crop(*NORMALIZATION),
    "nested": v1.Compose([compose_after_crop(), v1.Compose([v1.ToTensor(), v1.Normalize([0.3], [0.17])])]),
    "height and width": v1.Compose([v1.Resize((36, 50), Image.BICUBIC), v1.CenterCrop((32, 40)), v1.ToTensor()]),
    "crop only": v1.Compose([v1.CenterCrop(32), *NORMALIZATION]),
    "shorter side": v1.Compose([v1.Resize(32), *NORMALIZATION]),
    "grayscale": v1.Compose([v1.Grayscale(), compose_after_crop(v1.ToTensor(), v1.Normalize(0.4, 0.2))]),
    "3-channel grayscale": compose_after_crop(v1.Grayscale(3), *NORMALIZATION),
    "tensor first": v1.Compose([*NORMALIZATION, compose_after_crop()]),
    "identity lambda": compose_after_crop(v1.Lambda(lambda image: image.convert("RGB")), v1.ToTensor()),
    "v2": v2.Compose(
        [v2.ToImage(), v2.Resize(40), v2.CenterCrop(32), v2.ToDtype(torch.float32, True), v2.Normalize(MEAN, STD)]
    ),
    "v2 unscaled": v2.Compose([v2.Resize((32, 32)), v2.ToImage(), v2.ToDtype(torch.float32)]),
    "preset": torchvision.models.ResNet50_Weights.DEFAULT.transforms(crop_size=32, resize_size=37),
    "timm": timm.data.create_transform(32, interpolation="bicubic"),
}


def assert_files_match(data, reference, **keywords):
    """Assert that the preprocessing inferred from `data` reproduces the ImageFolder `reference` from its files."""
    preprocessing = infer_preprocessing(data, **keywords)
    for index in (1, 50, 118):
        frame = next(read_frames(Item("", reference.samples[index][0]), preprocessing))
        assert frame.pixels is not None, frame.error
        expected = preprocessing.to_pixel_values(reference[index][0].permute(1, 2, 0).numpy())
        assert np.abs(frame.pixels - expected).max() < 1.5


@pytest.mark.parametrize("transform_name", TRANSFORMS)
def test_common_transforms_are_reproduced_on_files(non_square_images, transform_name):
    data = ImageFolder(non_square_images, TRANSFORMS[transform_name])
    assert_files_match(data, data)


class TransformedSubset(Dataset):
    """A custom wrapper that applies a transform to another dataset."""

    def __init__(self, subset, transform):
        self.subset, self.transform = subset, transform

    def __len__(self):
        return len(self.subset)

    def __getitem__(self, index):
        image, label = self.subset[index]
        return self.transform(image), label


class InlineTransformDataset(Dataset):
    """A dataset that preprocesses in `__getitem__`, and has no transform attribute to inspect."""

    def __init__(self, root, resize_size):
        self.root, self.resize_size = root, resize_size
        self.names = sorted(path.relative_to(root) for path in root.glob("*/*"))

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        image = v1.CenterCrop(32)(v1.Resize(self.resize_size)(Image.open(self.root / self.names[index])))
        return (v1.ToTensor()(image) - 0.3) / 0.17, self.names[index].parent.name


def test_transform_is_found_inside_wrappers(non_square_images):
    reference = ImageFolder(non_square_images, TRANSFORMS["v1"])
    subsets = Subset(reference, range(100, 20, -1)), Subset(reference, range(20))
    for data in (
        DataLoader(subsets[0], 16, shuffle=True),
        DataLoader(ConcatDataset(subsets), None),
        TransformedSubset(Subset(ImageFolder(non_square_images), range(119, 0, -2)), TRANSFORMS["v1"]),
        TransformedSubset(list(ImageFolder(non_square_images)), TRANSFORMS["v1"]),
    ):
        assert_files_match(data, reference)


def test_inline_transform_is_verified_against_files(non_square_images):
    transform = v1.Compose([v1.Resize(37), v1.CenterCrop(32), v1.ToTensor(), v1.Normalize(0.3, 0.17)])
    assert_files_match(InlineTransformDataset(non_square_images, 37), ImageFolder(non_square_images, transform))
    uncommon_crop = InlineTransformDataset(non_square_images, 50)
    assert infer_preprocessing(uncommon_crop).mismatch_reason
    assert infer_preprocessing(uncommon_crop, resize="stretch").mismatch_reason
    assert not infer_preprocessing(uncommon_crop, crop_from=50).mismatch_reason


def test_explicit_keywords_combine_with_transform(non_square_images):
    data = ImageFolder(non_square_images, TRANSFORMS["v1"])
    assert_files_match(data, data, resize="crop", mean=MEAN, std=STD)


def test_calibration_dataset_must_have_same_preprocessing(non_square_images):
    data = ImageFolder(non_square_images, TRANSFORMS["v1"])
    calibration_data = ImageFolder(non_square_images, v1.Compose([v1.Resize((32, 32)), *NORMALIZATION]))
    assert "calibration" in infer_preprocessing(data, calibrate_on=calibration_data).mismatch_reason


@pytest.mark.parametrize("final_steps", [NORMALIZATION, [v1.PILToTensor()], []], ids=["float", "uint8", "PIL"])
def test_files_and_dataset_get_same_scores(non_square_images, model, final_steps, tmp_path):
    data = ImageFolder(non_square_images, compose_after_crop(*final_steps))
    demur.fit(data, model=model, unseen=True).save(tmp_path / "g")
    guard = demur.load(tmp_path / "g", model)
    images, _ = next(iter(DataLoader(ImageFolder(non_square_images, TRANSFORMS["v1"]), 120)))
    expected = guard.score(images)
    np.testing.assert_allclose(expected["confidence"], model(images).softmax(1).amax(1).detach(), atol=1e-4)
    for inputs in (non_square_images, data, ImageFolder(non_square_images)):
        np.testing.assert_allclose(guard.score(inputs)["score"], expected["score"], atol=2e-3)


@pytest.mark.parametrize("final_steps", [NORMALIZATION, [v1.PILToTensor()]], ids=["float", "uint8"])
@pytest.mark.parametrize("step", [v1.RandomHorizontalFlip(), v1.GaussianBlur(5, 2.0)], ids=["random", "unsupported"])
def test_files_are_rejected_if_transform_is_not_reproducible(non_square_images, model, step, final_steps):
    data = ImageFolder(non_square_images, compose_after_crop(step, *final_steps))
    guard = demur.fit(data, model=model, unseen=True, detectors="energy")
    assert guard.score(data)["score"].notna().all()
    rows = guard.score(non_square_images)
    assert rows["score"].isna().all()
    assert type(step).__name__ in rows["reason"][0]


def test_tensor_dataset_requires_explicit_resize(cell_images, model):
    data = TensorDataset(*load_tensors(cell_images / "val"))
    default_guard, explicit_guard = (
        demur.fit(data, model=model, unseen=True, detectors="energy", resize=resize) for resize in (None, "stretch")
    )
    assert "crop_from=" in default_guard.score(cell_images / "val")["reason"][0]
    expected = default_guard.score(data)["score"]
    np.testing.assert_allclose(explicit_guard.score(cell_images / "val")["score"], expected, atol=1e-4)


def test_onnx_export_keeps_crop_and_grayscale(non_square_images, model, tmp_path):
    data = ImageFolder(non_square_images, TRANSFORMS["3-channel grayscale"])
    demur.export(demur.fit(data, model=model, unseen=True, detectors="energy"), tmp_path / "g.onnx", non_square_images)
    metadata = {entry.key: entry.value for entry in onnx.load(tmp_path / "g.onnx").metadata_props}
    assert json.loads(metadata["preprocessing"])["crop_from"] == 40
