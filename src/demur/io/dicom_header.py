"""Queries on a DICOM header: the image's type, orientation, pixel spacing and position in its series."""

import hashlib
import math
import re
from functools import cache
from typing import Any

from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from demur.io.pixels import SliceOrientation, compute_slice_orientation
from demur.io.records import SlicePosition

_TOMOGRAPHIC_MODALITIES = ("CT", "MR", "PT", "NM")
_UNSPECIFIED_MODALITIES = ("", "OT")
_TOMOGRAPHIC_SOP_CLASS = re.compile(r"\b(CT|MR|PET|Positron|Secondary Capture)\b")
_DOSE_IMAGE_TYPE = re.compile(r"DOSE[ _]?(INFO|REPORT|SCREEN)|^DOSE$|^CT_SOM\d PROT$")
_DOSE_SERIES = re.compile(r"dose[ _]?(report|info|record|summary|screen|sheet)|patient protocol|exam summary", re.I)
_SPACING_KEYWORDS = ("ImagerPixelSpacing", "NominalScannedPixelSpacing", "ImagePlanePixelSpacing", "PixelAspectRatio")

_get_tag = cache(Tag)


def get_value(header: Dataset, keyword: str) -> Any:
    """Return an attribute's value or None. `Dataset.get` is several times slower, especially for a missing keyword."""
    return header[tag].value if (tag := _get_tag(keyword)) in header else None


def get_functional_group(header: Dataset, frame_index: int, keyword: str) -> Dataset:
    """Return the per-frame or shared functional group `keyword` of an enhanced multi-frame file, or else `header`."""
    per_frame = get_value(header, "PerFrameFunctionalGroupsSequence") or []
    shared = get_value(header, "SharedFunctionalGroupsSequence") or []
    for groups in (*per_frame[frame_index : frame_index + 1], *shared):
        if get_value(groups, keyword):
            return groups[keyword][0]
    return header


def _get_strings(header: Dataset, keyword: str) -> list[str]:
    """Return the values of a text attribute without pydicom's conversion, which is slow and may reject them."""
    element = header.get_item(_get_tag(keyword))
    if element is None or not element.value:
        return []
    if isinstance(element, RawDataElement):
        return [text.strip(" \0") for text in element.value.decode("latin-1").split("\\")]
    return [str(value).strip() for value in (element.value if element.VM > 1 else [element.value])]


def _get_string(header: Dataset, keyword: str) -> str:
    return "\\".join(_get_strings(header, keyword))


def _get_numbers(header: Dataset, keyword: str) -> tuple[float, ...]:
    """Return the values of a DS or IS attribute, or () if it is missing or malformed."""
    try:
        numbers = tuple(map(float, _get_strings(header, keyword)))
    except ValueError:
        return ()
    return numbers if all(map(math.isfinite, numbers)) else ()


def _get_number(header: Dataset, keyword: str) -> float | None:
    return next(iter(_get_numbers(header, keyword)), None)


def is_tomographic(header: Dataset) -> bool:
    """Return whether the image may be a cross-section, unlike a radiograph, an ultrasound image or a photograph."""
    if (modality := _get_string(header, "Modality")) not in _UNSPECIFIED_MODALITIES:
        return modality in _TOMOGRAPHIC_MODALITIES
    return bool(_TOMOGRAPHIC_SOP_CLASS.search(getattr(get_value(header, "SOPClassUID"), "name", "")))


def find_skip_reason(header: Dataset) -> str | None:
    """Return why a scanner's image is skipped if it is a localizer, a dose screen or a screen capture, or else None."""
    image_types = _get_strings(header, "ImageType")[2:]
    if "LOCALIZER" in image_types:
        return "a localiser, not a slice of the scan"
    has_orientation = bool(_get_strings(header, "ImageOrientationPatient"))
    if has_orientation and _get_string(header, "SOPClassUID") != uid.SecondaryCaptureImageStorage:
        return None
    if any(map(_DOSE_IMAGE_TYPE.search, image_types)) or _DOSE_SERIES.search(_get_string(header, "SeriesDescription")):
        return "a dose screen, not a slice of the scan"
    if "SCREEN SAVE" in image_types and _get_string(header, "Modality") in _TOMOGRAPHIC_MODALITIES:
        return "a saved screen, not a slice of the scan"
    return None


def get_orientation(header: Dataset, frame_index: int) -> SliceOrientation | None:
    group = get_functional_group(header, frame_index, "PlaneOrientationSequence")
    return compute_slice_orientation(_get_numbers(group, "ImageOrientationPatient"))


def get_pixel_spacing(header: Dataset, frame_index: int) -> tuple[float, ...]:
    """Return a pixel's (height, width) in an arbitrary unit, or (1, 1) if no attribute specifies it."""
    candidates = [_get_numbers(get_functional_group(header, frame_index, "PixelMeasuresSequence"), "PixelSpacing")]
    candidates += [_get_numbers(header, keyword) for keyword in _SPACING_KEYWORDS]
    return next((spacing for spacing in candidates if len(spacing) == 2 and min(spacing) > 0), (1, 1))


def get_slice_position(header: Dataset, is_slice: bool) -> SlicePosition:
    """Return the image's position in its series. Gaps are meaningful only if `is_slice`: one file for each slice."""
    instance_uid = _get_string(header, "SOPInstanceUID")
    instance_hash = instance_uid and hashlib.sha256(instance_uid.encode()).hexdigest()[:24]
    counts = {"NumberOfSeriesRelatedInstances": _get_number(header, "NumberOfSeriesRelatedInstances")}
    if is_slice and _get_strings(header, "ImageType")[:1] != ["DERIVED"]:  # A reformat inherits its source's count.
        counts["ImagesInAcquisition"] = _get_number(header, "ImagesInAcquisition")
    if is_slice and isinstance(slice_count := get_value(header, "NumberOfSlices"), int):
        counts["NumberOfSlices"] = slice_count
    expected_count, count_keyword = max((int(count or 0), keyword) for keyword, count in counts.items())
    if not is_slice:
        return SlicePosition(instance_hash, expected_count, count_keyword)
    orientation, position = get_orientation(header, 0), _get_numbers(header, "ImagePositionPatient")
    instance_number, thickness = _get_number(header, "InstanceNumber"), _get_number(header, "SliceThickness")
    return SlicePosition(
        instance_hash,
        expected_count,
        count_keyword,
        instance_number=None if instance_number is None else int(instance_number),
        position=position if orientation and len(position) == 3 else (),
        normal=orientation.normal if orientation else (),
        slice_spacing=abs(_get_number(header, "SpacingBetweenSlices") or thickness or 0),
        acquisition_number=_get_string(header, "AcquisitionNumber"),
    )
