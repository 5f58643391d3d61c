"""Synthetic DICOM datasets for the tests."""

import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset


def make_dicom(pixels, photometric="MONOCHROME2", **tags):
    """Return an uncompressed Secondary Capture dataset with the attributes `tags`. `pixels` may be None."""
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.SOPClassUID, dataset.SOPInstanceUID = uid.SecondaryCaptureImageStorage, uid.generate_uid()
    if pixels is not None:
        dataset.set_pixel_data(np.ascontiguousarray(pixels), photometric, 8 * pixels.dtype.itemsize)
    for keyword, value in tags.items():
        setattr(dataset, keyword, value)
    return dataset


def make_sequence(**tags):
    """Return the value of a sequence attribute that has one item."""
    item = Dataset()
    item.update(tags)
    return [item]


def save_dicom(dataset, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path
