"""Loading weights from checkpoints in the structures that training scripts produce."""

import argparse
import collections
import enum
import functools
import os
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from tiny_model import TinyCNN

from demur import DemurError
from demur.models.torch.architectures import load_pretrained_backbone, resolve_backbone_architecture
from demur.models.torch.user_model import load_user_model


class CustomDict(dict):
    class Mode(enum.Enum):
        FAST = 1


class CallOnUnpickle:
    def __init__(self, function, args):
        self.function, self.args = function, args

    def __reduce__(self):
        return self.function, self.args


def add_prefix(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def perturb_weights(state):
    return {key: tensor + 1 for key, tensor in state.items()}


def assert_has_weights(model, state):
    assert all(torch.equal(tensor, state[key]) for key, tensor in model.state_dict().items())


LOSS_STATE = {"criterion.weight": torch.ones(3)}
NON_TENSOR_OBJECTS = {
    "args": argparse.Namespace(lr=0.1, out=Path("runs"), make=functools.partial(torch.optim.SGD, lr=1)),
    "best": np.float64(0.9),
    "random": np.random.RandomState(0).get_state(),
    "settings": CustomDict({CustomDict.Mode.FAST: {1, 2}}),
    "history": collections.defaultdict(list, loss=collections.deque([1.0])),
    "criterion": torch.nn.CrossEntropyLoss(torch.ones(3)),
}
CHECKPOINT_BUILDERS = {
    "lightning": lambda state: {"state_dict": add_prefix("model.", state) | LOSS_STATE},
    "net prefix": lambda state: add_prefix("net.", state),
    "nested": lambda state: {
        "run": {"weights": add_prefix("module.encoder._orig_mod.", state)},
        "loss": torch.ones(()),
    },
    "loss weights": lambda state: state | LOSS_STATE,
    "tuple": lambda state: (state, 3),
    "non-tensor objects": lambda state: {"model": state, **NON_TENSOR_OBJECTS},
    "dict subclass": lambda state: CustomDict(net=state),
    "ema key": lambda state: {"model_ema": perturb_weights(state), "network": state},
    "ema prefix": lambda state: add_prefix("ema.module.", perturb_weights(state)) | state,
    "only ema": lambda state: {"ema": state},
    "conventional key": lambda state: {"best": perturb_weights(state), "model": state},
    "identical copies": lambda state: {"best": dict(state), "last": state},
}


@pytest.mark.parametrize("structure", CHECKPOINT_BUILDERS)
def test_matching_state_dict_is_selected(structure, tmp_path):
    state = timm.create_model("test_resnet", num_classes=3).state_dict()
    torch.save(CHECKPOINT_BUILDERS[structure](state), path := tmp_path / "weights.ckpt")
    assert_has_weights(load_user_model("test_resnet", path, None)[0], state)
    assert_has_weights(load_user_model(timm.create_model("test_resnet", num_classes=3), path, None)[0], state)
    assert_has_weights(load_pretrained_backbone(resolve_backbone_architecture("test_resnet"), path), state)


@pytest.mark.parametrize("save_options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}])
def test_pickled_code_is_not_executed(save_options, tmp_path):
    state, marker_path = TinyCNN().state_dict(), str(tmp_path / "executed")
    calls = [
        CallOnUnpickle(os.mkdir, (marker_path,)),
        CallOnUnpickle(exec, (f"open({marker_path!r}, 'w')",)),
        CallOnUnpickle(torch.save, (1, marker_path)),
    ]
    torch.save({"model": state, "calls": calls, **NON_TENSOR_OBJECTS}, tmp_path / "weights.pt", **save_options)
    assert_has_weights(load_user_model(TinyCNN(), tmp_path / "weights.pt", None)[0], state)
    assert not Path(marker_path).exists()


def test_ambiguous_state_dicts_are_listed_in_error(tmp_path):
    state = TinyCNN().state_dict()
    torch.save({"student": state, "teacher": perturb_weights(state)}, tmp_path / "weights.pt")
    with pytest.raises(DemurError, match=r"(?s)several state dicts.*'student'.*'teacher'"):
        load_user_model(TinyCNN(), tmp_path / "weights.pt", None)


def test_unexpected_keys_are_rejected(tmp_path):
    deeper_resnet = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [3, 2, 2, 2])
    torch.save(add_prefix("net.", deeper_resnet.state_dict()), tmp_path / "deeper.pt")
    with pytest.raises(DemurError, match=r"layer1\.2\.conv1\.weight: not in the model"):
        load_user_model("torchvision:resnet18", tmp_path / "deeper.pt", None)
    torch.save(TinyCNN().state_dict() | {"fc2.weight": torch.ones(3, 3)}, tmp_path / "extra_head.pt")
    with pytest.raises(DemurError, match=r"fc2\.weight: not in the model"):
        load_user_model(TinyCNN(), tmp_path / "extra_head.pt", None)
