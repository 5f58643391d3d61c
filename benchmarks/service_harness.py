"""A `demur serve` subprocess on loopback, and synthetic DICOM series to send to it with DCMTK."""

import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import httpx
import numpy as np
from pydicom import Dataset, FileMetaDataset, uid

from demur.demo import synthetic

# A virtual environment puts pynetdicom's programs of the same names first on PATH.
_SYSTEM_PATH = "/usr/bin:/usr/local/bin:/opt/homebrew/bin"
STORESCU, ECHOSCU = (shutil.which(name, path=_SYSTEM_PATH) for name in ("storescu", "echoscu"))
SLICES_PER_SERIES = 4
TOKEN = "t"


class ServiceProcess:
    """A `demur serve` subprocess on a free port. It is ready on construction and is killed on leaving the context."""

    def __init__(self, guard_path: Path, *options: Any, environment: Mapping[str, str] = os.environ) -> None:
        arguments = [sys.executable, "-m", "demur", "serve", guard_path, "--port", "0", *map(str, options)]
        environment = {**environment, "DEMUR_TOKEN": TOKEN}
        self.process = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, env=environment)
        log_lines = []
        for line in self.process.stderr:
            log_lines.append(line)
            if line.startswith("Serving"):
                break
        else:
            raise RuntimeError(f"demur serve exited with status {self.process.wait()}:\n{''.join(log_lines)}")
        threading.Thread(target=self.process.stderr.read, daemon=True).start()  # a full pipe would block the server
        self.url = log_lines[-1].split()[2]
        self.dicom_port = next((line.split()[-1] for line in log_lines if line.startswith("Receiving")), None)
        self.client = self.create_client()

    def create_client(self) -> httpx.Client:
        """Return a new authenticated HTTP client."""
        return httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()


def wait_until[T](condition: Callable[[], T], timeout: float = 90) -> T:
    """Poll `condition` and return its first truthy value, or raise `TimeoutError` after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition was still false after timeout={timeout} seconds")
        time.sleep(0.1)
    return value


def write_series(
    directory: Path, cell_types: Sequence[str], seed: int, has_slice_count: bool = True, **tags: Any
) -> list[Path]:
    """Write one DICOM series with a 32-pixel slice for each of `cell_types`, and return the paths.

    `has_slice_count` sets ImagesInAcquisition, from which a receiver can tell that the series is complete.
    """
    rng, paths = np.random.default_rng(seed), []
    series_tags = {
        "SOPClassUID": uid.SecondaryCaptureImageStorage,
        "StudyInstanceUID": uid.generate_uid(),
        "SeriesInstanceUID": uid.generate_uid(),
        "PatientID": f"P{seed}",
        "Manufacturer": "Acme",
    }
    if has_slice_count:
        series_tags["ImagesInAcquisition"] = len(cell_types)
    Path(directory).mkdir(parents=True, exist_ok=True)
    for number, cell_type in enumerate(cell_types, 1):
        dataset = Dataset()
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        dataset.set_pixel_data(np.asarray(synthetic.draw_image(cell_type, rng, 32).convert("RGB")), "RGB", 8)
        dataset.update({"SOPInstanceUID": uid.generate_uid(), "InstanceNumber": number} | series_tags | tags)
        paths.append(Path(directory, f"{seed}-{number}.dcm"))
        dataset.save_as(paths[-1], enforce_file_format=True)
    return paths


def write_id_series(root: Path, count: int, first_seed: int = 0) -> Path:
    """Write `count` in-distribution series into one directory per class, and return `root`."""
    for seed in range(first_seed, first_seed + count):
        cell_type = synthetic.ID_CLASSES[seed % 3]
        write_series(root / cell_type, [cell_type] * SLICES_PER_SERIES, seed)
    return root


def send_dicom(port: int | str, paths: Sequence[Path], *options: str) -> tuple[list[Path], str]:
    """Send files to a loopback port with storescu, and return the acknowledged paths and storescu's output."""
    arguments = [STORESCU, "-v", "-aec", "DEMUR", *options, "127.0.0.1", str(port), *map(str, paths)]
    output = subprocess.run(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env={"TCP_NODELAY": "1"}
    ).stdout
    transfers = output.split("Sending file: ")[1:]
    return [Path(text.splitlines()[0]) for text in transfers if "Store Response (Success)" in text], output
