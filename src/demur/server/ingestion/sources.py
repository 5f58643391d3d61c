"""The sources of incoming files: a watched directory, and a durable inbox that the DICOM receiver fills."""

import hashlib
import ipaddress
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from demur.cases.repository import WATCHED_KEY_PREFIX, CaseRepository, make_private_directory
from demur.data.files import list_images
from demur.errors import DemurError, describe_exception, format_option, import_optional
from demur.utils.console import logger
from demur.utils.outputs import write_atomically

DEBOUNCE_SECONDS = 2.0
_MAX_LISTING_TIME_FRACTION = 0.1
_INBOX_NAME = "inbox"
_RESERVED_BYTES = 256_000_000  # kept free, so that an acknowledged instance can still become a case
_STATUS_SUCCESS, _STATUS_OUT_OF_RESOURCES = 0x0000, 0xA700
_REJECTED_PERMANENT, _SOURCE_SERVICE_USER, _CALLING_AE_NOT_RECOGNIZED = 1, 1, 3  # fields of A-ASSOCIATE-RJ
_MAX_ASSOCIATIONS, _MAX_PDU_BYTES = 32, 1 << 20


class IncomingFile(NamedTuple):
    """A file to ingest. `key` is its idempotency key. `acknowledge` is called once its frames are in the store."""

    key: str
    path: Path
    name: str
    acknowledge: Callable[[], object]


class WatchedDirectory:
    """A polled directory that is never modified. A file is ingested once its size and mtime are stable."""

    def __init__(self, directory: Path, store_directory: Path) -> None:
        watch_option, store_option = (
            format_option("watch", str(directory)),
            format_option("store", str(store_directory)),
        )
        if not directory.is_dir():
            raise DemurError(f"{watch_option} is not a directory")
        paths = directory.resolve(), store_directory.resolve()
        if paths[0].is_relative_to(paths[1]) or paths[1].is_relative_to(paths[0]):
            raise DemurError(f"{watch_option} and {store_option} must not contain one another")
        self.directory, self._next_poll_time = directory, 0.0
        self._first_seen_times: dict[str, float] = {}
        self._ingested_keys: set[str] = set()

    def iter_files(self) -> Iterator[IncomingFile]:
        """Yield the new and changed files that have been stable for `DEBOUNCE_SECONDS`."""
        if (now := time.monotonic()) < self._next_poll_time:
            return
        paths = {_compute_file_key(path): Path(path) for path in list_images(self.directory).files}
        self._next_poll_time = now + (time.monotonic() - now) / _MAX_LISTING_TIME_FRACTION
        self._ingested_keys &= paths.keys()
        new_keys = (key for key in paths if key not in self._ingested_keys)
        self._first_seen_times = {key: self._first_seen_times.get(key, now) for key in new_keys}
        for key, first_seen_time in self._first_seen_times.items():
            if now - first_seen_time >= DEBOUNCE_SECONDS:
                name = os.fsencode(paths[key].relative_to(self.directory)).decode(errors="replace")
                yield IncomingFile(key, paths[key], name, partial(self._ingested_keys.add, key))


def _compute_file_key(path: str) -> str:
    try:
        status = os.stat(path)  # noqa: PTH116
        fingerprint = status.st_size, status.st_mtime_ns
    except OSError:  # the reader will report the error
        fingerprint = 0, 0
    return WATCHED_KEY_PREFIX + hashlib.sha256(ascii((path, fingerprint)).encode()).hexdigest()


def list_inbox_files(repository: CaseRepository) -> list[Path]:
    return list((repository.directory / _INBOX_NAME).glob("[!.]*"))


class Inbox:
    """A durable queue of unscored instances. Files are content-addressed, so an instance sent twice is one file."""

    def __init__(self, repository: CaseRepository) -> None:
        self.repository, self.directory = repository, make_private_directory(repository.directory / _INBOX_NAME)
        for temporary_path in self.directory.glob(".*"):  # none of these was acknowledged
            temporary_path.unlink()

    def enqueue(self, content: bytes) -> None:
        """Write an instance, and return only once the file and its directory entry would survive a power failure."""
        if (free_bytes := shutil.disk_usage(self.directory).free) < len(content) + _RESERVED_BYTES:
            raise DemurError(f"the disk of the store is full: {free_bytes:,} bytes free, {_RESERVED_BYTES:,} reserved")
        with write_atomically(self.directory / f"{hashlib.sha256(content).hexdigest()}.dcm") as temporary_path:
            temporary_path.touch(0o600)
            temporary_path.write_bytes(content)
        if os.name == "posix":
            descriptor = os.open(self.directory, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def iter_files(self) -> Iterator[IncomingFile]:
        """Yield the queued files, oldest first."""
        for path in sorted(list_inbox_files(self.repository), key=lambda path: path.stat().st_mtime_ns):
            yield IncomingFile(path.stem, path, path.name, partial(path.unlink, missing_ok=True))


class SenderAllowlist:
    """The permitted DICOM senders, each ADDRESS or AE_TITLE@ADDRESS. ADDRESS may be a network, as in 10.0.4.0/24."""

    def __init__(self, entries: Sequence[str]) -> None:
        self.rules = []
        for entry in entries or ["127.0.0.0/8"]:
            ae_title, _, address = entry.rpartition("@")
            try:
                self.rules.append((ae_title.strip(), ipaddress.IPv4Network(address.strip())))
            except ValueError as error:
                expected = "an IPv4 address or network, or AE_TITLE@ADDRESS"
                raise DemurError(f"{format_option('allow_sender', entry)} must be {expected}") from error

    @property
    def bind_address(self) -> str:
        return "127.0.0.1" if all(network.is_loopback for _, network in self.rules) else "0.0.0.0"

    def is_allowed(self, ae_title: str, address: str) -> bool:
        sender = ipaddress.ip_address(address)
        return any(sender in network and expected in ("", ae_title.strip()) for expected, network in self.rules)


@contextmanager
def start_dicom_receiver(inbox: Inbox, port: int, ae_title: str, allowlist: SenderAllowlist) -> Iterator[int]:
    """Run a C-STORE and C-ECHO SCP, and yield its port. It enqueues any SOP class and transfer syntax unchanged."""
    pynetdicom = import_optional("pynetdicom", "serve", "Receiving DICOM")
    pynetdicom._config.LOG_HANDLER_LEVEL = "none"  # its log would contain patients' tags
    pynetdicom._config.UNRESTRICTED_STORAGE_SERVICE = True
    try:
        entity = pynetdicom.AE(ae_title)
    except (ValueError, TypeError) as error:
        raise DemurError(f"{format_option('ae_title', ae_title)} must be 1 to 16 printable ASCII characters") from error
    entity.maximum_associations, entity.maximum_pdu_size = _MAX_ASSOCIATIONS, _MAX_PDU_BYTES
    entity.add_supported_context(pynetdicom.sop_class.Verification)
    events = pynetdicom.evt
    handlers = [(events.EVT_REQUESTED, _handle_association, [allowlist]), (events.EVT_C_STORE, _handle_store, [inbox])]
    try:
        server = entity.start_server((allowlist.bind_address, port), block=False, evt_handlers=handlers)
    except OSError as error:
        raise DemurError(f"cannot listen for DICOM on port {port}: {error.strerror}") from error
    try:
        yield server.server_address[1]
    finally:
        entity.shutdown()


def _handle_association(event: Any, allowlist: SenderAllowlist) -> None:
    ae_title, address = event.assoc.requestor.primitive.calling_ae_title, event.assoc.requestor.address
    if not allowlist.is_allowed(ae_title, address):
        logger.warning("Rejected the association from %r at %s, which is not an allowed sender", ae_title, address)
        event.assoc.acse.send_reject(_REJECTED_PERMANENT, _SOURCE_SERVICE_USER, _CALLING_AE_NOT_RECOGNIZED)
        event.assoc.kill()


def _handle_store(event: Any, inbox: Inbox) -> Any:
    from pydicom import Dataset

    try:
        inbox.enqueue(event.encoded_dataset())
    except (DemurError, OSError) as error:
        logger.warning("Refused an instance: %s", describe_exception(error))
        response = Dataset()
        response.Status, response.ErrorComment = (
            _STATUS_OUT_OF_RESOURCES,
            "cannot store the instance; is the disk full?",
        )
        return response
    return _STATUS_SUCCESS
