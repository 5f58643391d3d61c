"""Decisions from the user's own forward pass, for images and volumes."""

import copy
from concurrent.futures import ThreadPoolExecutor

import model_factory
import numpy as np
import pytest
import torch
from monai.data import DataLoader, Dataset, MetaTensor
from tiny_model import load_tensors

import demur
from demur import DemurError


@pytest.fixture(scope="module")
def user_model_guard(fit_user_model_guard):
    return fit_user_model_guard(detectors="fusion,gram-star,vim")


@pytest.fixture(scope="module")
def images(cell_images):
    return torch.cat([load_tensors(cell_images / name)[0] for name in ("test", "foreign")])


def assert_same_rows(actual, expected):
    assert list(actual.columns) == list(expected.columns)
    assert actual[["frame", "decision", "label", "reason"]].equals(expected[["frame", "decision", "label", "reason"]])
    np.testing.assert_allclose(actual.filter(like="score"), expected.filter(like="score"), rtol=5e-3, atol=5e-3)


def count_hooks(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_watch_matches_score_with_one_forward_pass(mode, user_model_guard, model, images):
    calls, expected_logits = [], model(images)
    counter_hook = model.stages[0].register_forward_hook(lambda *_: calls.append(1))
    with counter_hook, mode(), user_model_guard.watch(model, probabilities=True, false_alarm=0.1) as session:
        logits = torch.cat([model(batch) for batch in images.split(32)])
    assert (len(calls), count_hooks(model)) == (4, 0)
    torch.testing.assert_close(logits, expected_logits, atol=1e-5, rtol=1e-5)
    assert logits.requires_grad == (mode is torch.enable_grad)
    model(images)  # outside the block
    assert_same_rows(session.table(), user_model_guard.score(images, probabilities=True, false_alarm=0.1))


def test_watch_supports_partial_tables_and_threads(user_model_guard, model, images):
    with user_model_guard.watch(model) as session, ThreadPoolExecutor(4) as pool:
        model(images[:5])
        assert len(session.table(clear=True)) == 5
        list(pool.map(model, images.split(4)))
        table = session.table()
    assert table["frame"].tolist() == list(range(5, 105))
    np.testing.assert_allclose(
        np.sort(table["score"]), np.sort(user_model_guard.score(images)["score"]), rtol=5e-3, atol=5e-3
    )


def test_in_place_changes_to_inputs_and_outputs_do_not_affect_rows(fit_user_model_guard, model, images):
    # Its logits are not those of a linear head, so the guard takes them from what it returns.
    bounded = torch.nn.Sequential(model, torch.nn.Hardtanh(-2, 2)).eval()
    guard = fit_user_model_guard(model=bounded, detectors="energy")
    with torch.no_grad(), guard.watch(bounded) as session:
        for image in images[:5].clone().split(1):
            bounded(image).neg_()
            image.zero_()
    assert_same_rows(session.table(), guard.score(images[:5]))


def test_mismatched_model_or_inputs_are_rejected(user_model_guard, model, images):
    def run_watched(network, call):
        with user_model_guard.watch(network):
            call(network)

    modified_model = copy.deepcopy(model)
    modified_model.fc.bias.data += 1
    for network, call, message in (
        (modified_model, lambda network: network(images), "weights differ"),
        (copy.deepcopy(model).train(), lambda network: network(images), "training mode"),
        (model, lambda network: network(images[..., :24]), "does not match the guard's preprocessing"),
        (model, lambda network: torch.autocast("cpu", torch.bfloat16)(network)(images), "no calibration in 16 bits"),
    ):
        if "16 bits" in message and len(user_model_guard.state.calibration) > 1:
            continue  # this processor has bfloat16, and so the guard has such a calibration
        with pytest.raises(DemurError, match=message):
            run_watched(network, call)
        assert count_hooks(network) == 0
    with (
        pytest.raises(DemurError, match="needs a guard around a torch network"),
        demur.fit(model_factory.make_embeddings(40, 0)).watch(model),
    ):
        pass


def test_watch_in_a_monai_loop_over_volumes():
    def create_loader(count, seed, **options):
        entries = model_factory.make_volumes(count, seed, (12, 16, 12), **options).entries
        return DataLoader(
            Dataset([{key: MetaTensor(value) for key, value in entry.items()} for entry in entries]), 0, batch_size=4
        )

    unet = model_factory.build_unet(3)
    guard = demur.fit(create_loader(40, 0), model=unet, calibrate_on=create_loader(30, 1), detectors="fusion,gram-star")
    assert guard.classes == ["unlabelled"]
    for data in (create_loader(8, 2), create_loader(8, 3, noise=0.5)):
        with guard.watch(unet) as session, torch.no_grad():
            masks = [unet(batch["image"]) for batch in data]
        assert isinstance(masks[0], MetaTensor)
        assert_same_rows(session.table(), guard.score(data))
    assert (session.table()["decision"] == "defer").all()
    volume = model_factory.make_volumes(1, 4).entries[0]["image"]
    assert len({guard.score(layout)["score"][0] for layout in (volume, volume[0], volume[None], volume.numpy())}) == 1
    assert guard.score(0 * volume)["reason"][0] == "unfamiliar appearance"
    assert "2 channels" in guard.score(volume.repeat(2, 1, 1, 1))["reason"][0]
    assert "takes volumes" in guard.score(np.zeros((8, 8), np.uint8))["reason"][0]
