"""The paths of a Dataset's entries, and MONAI-style dictionary entries."""

import numpy as np
import pytest
import torch
from tiny_model import build_dataset
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate

import demur
from demur import DemurError
from demur.data.sources import load_labeled_data
from demur.data.tables import TableOptions

WRAPPERS = {
    "plain": lambda data: data,
    "subset": lambda data: Subset(data, torch.tensor([70, 3, 41])),
    "concatenated": lambda data: Subset(ConcatDataset([Subset(data, [9, 8]), data]), [1, 50, 0]),
    "loader": lambda data: DataLoader(Subset(data, range(79, 0, -7)), 5, drop_last=True),
    "unbatched": lambda data: DataLoader(Subset(data, [5, 1]), None),
}


@pytest.mark.parametrize("wrapper_name", WRAPPERS)
def test_rows_have_paths_of_their_files(wrapper_name, guard, cell_images):
    data = build_dataset(cell_images / "test")
    rows = guard.score(WRAPPERS[wrapper_name](data))
    assert set(rows["frame"]) == {0}
    index_by_path = {path: index for index, (path, _) in enumerate(data.samples)}
    expected = guard.score(torch.stack([data[index_by_path[path]][0] for path in rows["path"]]))
    np.testing.assert_allclose(rows["score"], expected["score"], atol=1e-3)


@pytest.mark.parametrize("options", [{"shuffle": True}, {"collate_fn": lambda batch: default_collate(batch[::-1])}])
def test_rows_have_no_path_if_order_is_unknown(options, guard, cell_images):
    rows = guard.score(DataLoader(build_dataset(cell_images / "test"), 16, **options))
    assert set(rows["path"]) == {"<data set>"}
    assert list(rows["frame"]) == list(range(80))


class MetaTensor(torch.Tensor):
    """A stub of MONAI's tensor subclass, which looks up each image's metadata when a batch is indexed."""

    def __getitem__(self, index):
        raise IndexError("no metadata")


def collate_flattened(batch):
    return default_collate([sample for entry in batch for sample in (entry if isinstance(entry, list) else [entry])])


@pytest.mark.parametrize("crop_count", [0, 2])
@pytest.mark.parametrize("collate", [None, collate_flattened, list])
def test_dictionary_entries(crop_count, collate):
    def make_entry(index):
        image = torch.full((1, 4, 4), float(index)).as_subclass(MetaTensor)
        sample = {"image": image, "label": torch.tensor(index % 3).as_subclass(MetaTensor), "name": "x"}
        return [sample] * crop_count or sample

    data = [make_entry(index) for index in range(5)]
    for loader in (data, DataLoader(data, 2, collate_fn=collate)):
        items = load_labeled_data(loader, TableOptions()).items
        actual = sorted((item.source.values.mean(), item.label, item.source.values.shape) for item in items)
        assert actual == [(index, str(index % 3), (4, 4, 1)) for index in range(5) for _ in range(crop_count or 1)]


def test_dictionary_without_image_or_with_mask_is_rejected(model):
    with pytest.raises(DemurError, match="keys 'scan'"):
        demur.fit([{"scan": torch.ones(3, 32, 32)}], model=model, unseen=True)
    with pytest.raises(DemurError, match="looks like a mask"):
        demur.fit([{"image": torch.ones(3, 32, 32), "label": torch.eye(32)}], model=model, unseen=True)
