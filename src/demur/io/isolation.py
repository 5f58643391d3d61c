"""Running a generator in a worker process, so that a native decoder's crash or hang becomes an exception.

Each open generator has a worker to itself and no caller waits for a free one, so threads and generators cannot
deadlock. Workers are plain subprocesses: unlike `multiprocessing`, they do not import the user's script again, and a
daemonic process may start them.
"""

import atexit
import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from enum import Enum, auto
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from demur.errors import DemurError, describe_exception, is_cli_syntax, use_cli_syntax

_WORKER_PROGRAM = "from demur.io.isolation import run_worker; run_worker()"
# glibc would return each frame's arrays to the system and fault them in again, which adds a third to a slice's time.
_WORKER_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    "OPENBLAS_NUM_THREADS": "1",
}
_READY_LINE = b"demur decoder ready\n"
_MAX_WORKER_BYTES = 8 * 2**30
_IDLE_TIMEOUT_SECONDS, _NO_TIMEOUT = 300, 40 * 24 * 3600
_LENGTH_PREFIX_BYTES = 8


class DecoderError(DemurError):
    """A worker crashed or timed out during a step. `tags` are the last that it reported in that step."""

    def __init__(self, outcome: str, tags: dict[str, Any]) -> None:
        super().__init__(f"the decoder {outcome}; the file is probably corrupt")
        self.tags = tags


class _DecoderCrashError(DecoderError):
    """A worker exited before its timeout."""


class _DecodeTask(NamedTuple):
    """A call of an importable generator function. `timeout` is in seconds per step."""

    function: Callable[..., Iterator[Any]]
    arguments: tuple[Any, ...]
    timeout: float
    uses_cli_syntax: bool


class _ControlMessage(Enum):
    """The parent sends a `_DecodeTask`, `NEXT` or `CANCEL`. The worker answers the first two with a value or `END`."""

    NEXT = auto()
    CANCEL = auto()
    END = auto()


class _TagsMessage(NamedTuple):
    """The tags that a task has read so far, which the worker sends during a step."""

    tags: dict[str, Any]


class ReportedTags(dict[str, Any]):
    """Tags that a worker sends to its parent on each update, so that a slice that crashes it keeps its series."""

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, *args: Any, **kwargs: Any) -> None:
        super().update(*args, **kwargs)
        if _response_pipe:
            _send(_response_pipe, _TagsMessage(dict(self)))


# The pipes are unbuffered, because a fork would copy a buffer's lock and contents.
def _send(pipe: IO[bytes], message: object) -> None:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    remaining = memoryview(len(payload).to_bytes(_LENGTH_PREFIX_BYTES) + payload)
    while remaining:
        remaining = remaining[pipe.write(remaining) :]


def _receive(pipe: IO[bytes]) -> Any:
    return pickle.loads(_read_exactly(pipe, int.from_bytes(_read_exactly(pipe, _LENGTH_PREFIX_BYTES))))


def _read_exactly(pipe: Any, byte_count: int) -> bytearray:
    buffer = bytearray(byte_count)
    remaining = memoryview(buffer)
    while remaining:
        if not (read_count := pipe.readinto(remaining)):
            raise EOFError
        remaining = remaining[read_count:]
    return buffer


class _ImportState(NamedTuple):
    """`sys.path` and the modules that `sys.modules` blocks. A worker is reused only while it matches its parent's."""

    path: list[str]
    blocked_modules: list[str]

    @classmethod
    def capture(cls) -> "_ImportState":
        return cls(list(sys.path), [name for name, module in sys.modules.copy().items() if module is None])


class _WorkerProcess:
    """The parent's handle on one worker."""

    def __init__(self, import_state: _ImportState) -> None:
        self.import_state, self.is_new = import_state, True
        python_path = os.pathsep.join(str(Path(directory).absolute()) for directory in import_state.path)
        with _spawn_lock:
            self.process: Any = subprocess.Popen(
                [sys.executable, "-P", "-c", _WORKER_PROGRAM, *import_state.blocked_modules],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=os.environ | _WORKER_ENVIRONMENT | {"PYTHONPATH": python_path},
                process_group=0,  # Ctrl-C must not reach the worker.
            )
            _workers.add(self)
        self._wait_until_ready()

    def _wait_until_ready(self) -> None:
        if not any(line.endswith(_READY_LINE) for line in self.process.stdout):
            raise DemurError(f"cannot start a decoder process: {self.stop()[-200:].decode(errors='replace')}")

    def iter_results(self, task: _DecodeTask) -> Iterator[Any]:
        """Yield the task's values, then return this worker to the idle pool."""
        value = None
        try:
            value = self._request(task, task.timeout)
            while value is not _ControlMessage.END:
                yield value
                value = self._request(_ControlMessage.NEXT, task.timeout)
        finally:
            self._release(is_finished=value is _ControlMessage.END)

    def _request(self, message: _DecodeTask | _ControlMessage, timeout: float) -> Any:
        tags: dict[str, Any] = {}
        deadline = time.monotonic() + timeout
        try:
            _send(self.process.stdin, message)
            while isinstance(response := _receive(self.process.stdout), _TagsMessage):
                tags = response.tags
            return response
        except Exception as error:  # A crashing process may also send a partial or corrupt response.
            has_timed_out = time.monotonic() >= deadline
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(1)
            self.stop()
            if has_timed_out:
                raise DecoderError(f"was stopped after {timeout:.0f} seconds with no frame", tags) from error
            status = self.process.returncode
            detail = f"exit status {status}" if status else describe_exception(error)
            raise _DecoderCrashError(
                f"crashed ({signal.strsignal(-status) if status < 0 else detail})", tags
            ) from error
        except BaseException:  # After Ctrl-C, the pending response must not be taken for the next file's.
            self.stop()
            raise

    def _release(self, is_finished: bool) -> None:
        try:
            if not is_finished:
                _send(self.process.stdin, _ControlMessage.CANCEL)
        except (OSError, ValueError):  # The process has exited.
            self.stop()
        else:
            self.is_new = False
            _idle_workers.append(self)

    def stop(self) -> bytes:
        """Kill the process and return the start of its standard error."""
        self.process.kill()
        self.process.wait()
        stderr = b"" if self.process.stderr.closed else self.process.stderr.read(4096)
        self.close_pipes()
        return stderr

    def close_pipes(self) -> None:
        for pipe in (self.process.stdin, self.process.stdout, self.process.stderr):
            pipe.close()
        _workers.discard(self)


_workers: set[_WorkerProcess] = set()
_idle_workers: deque[_WorkerProcess] = deque()  # Lock-free: a generator cannot safely lock while garbage-collected.
_spawn_lock = threading.Lock()
_response_pipe: IO[bytes] | None = None  # Set only in a worker.


def iter_in_worker[T](function: Callable[..., Iterator[T]], *arguments: Any, timeout: float) -> Iterator[T]:
    """Yield the values of `function(*arguments)` from a worker, each computed on demand within `timeout` seconds."""
    task = _DecodeTask(function, arguments, timeout, is_cli_syntax())
    import_state, yielded_count = _ImportState.capture(), 0
    worker = _pop_idle_worker(import_state) or _WorkerProcess(import_state)
    try:
        for value in worker.iter_results(task):
            yielded_count += 1
            yield value
    except _DecoderCrashError:
        if worker.is_new:
            raise
        # An earlier file may have corrupted the worker's memory, so only the crash of a new worker is reported.
        yield from islice(_WorkerProcess(import_state).iter_results(task), yielded_count, None)


def _pop_idle_worker(import_state: _ImportState) -> _WorkerProcess | None:
    """Return the most recently used worker, so that those left over from a burst reach their idle timeout."""
    with suppress(IndexError):
        while True:
            worker = _idle_workers.pop()
            if worker.process.poll() is None and worker.import_state == import_state:
                return worker
            worker.stop()
    return None


@atexit.register
def stop_workers() -> None:
    _idle_workers.clear()
    for worker in _workers.copy():
        worker.stop()


def _detach_workers_after_fork() -> None:
    _spawn_lock.release()
    _idle_workers.clear()
    for worker in _workers.copy():
        worker.process.poll()  # Popen finds that the worker is not a child of this process, and never signals it.
        worker.is_new = False
        worker.close_pipes()


if sys.platform != "win32":
    # A fork during a spawn would inherit pipe ends that nothing closes.
    os.register_at_fork(
        before=_spawn_lock.acquire, after_in_parent=_spawn_lock.release, after_in_child=_detach_workers_after_fork
    )


def run_worker() -> None:
    """Run a worker's main loop: one generator step per request. `sys.argv` lists the modules to block."""
    global _response_pipe
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    blocked_modules: dict[str, Any] = dict.fromkeys(sys.argv[1:])
    sys.modules.update(blocked_modules)
    request_pipe, _response_pipe, liveness_pipe = _detach_standard_streams()
    if sys.platform == "linux":
        _limit_worker(liveness_pipe)
    _response_pipe.write(_READY_LINE)
    generator: Iterator[Any] | None = None
    while True:
        _set_exit_timer(_IDLE_TIMEOUT_SECONDS if generator is None else _NO_TIMEOUT)
        request = _receive(request_pipe)
        if isinstance(request, _DecodeTask):
            task, generator = request, request.function(*request.arguments)
        _set_exit_timer(task.timeout)
        if request is _ControlMessage.CANCEL or generator is None:
            generator = None
            continue
        with use_cli_syntax() if task.uses_cli_syntax else nullcontext():
            response = next(generator, _ControlMessage.END)
        _set_exit_timer(_NO_TIMEOUT)  # The parent may be suspended.
        _send(_response_pipe, response)
        if response is _ControlMessage.END:
            generator = None


def _set_exit_timer(seconds: float) -> None:
    """Exit after `seconds`. Neither timer needs the GIL, which a hanging decoder may hold."""
    if sys.platform == "win32":
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        signal.setitimer(signal.ITIMER_REAL, seconds)


def _detach_standard_streams() -> list[IO[bytes]]:
    """Return copies of the three pipes to the parent, and redirect whatever a decoder prints to the null device."""
    pipes: list[IO[bytes]] = [os.fdopen(os.dup(fd), mode, 0) for fd, mode in enumerate(("rb", "wb", "wb"))]
    null_fd = os.open(os.devnull, os.O_RDWR)
    for fd in range(len(pipes)):
        os.dup2(null_fd, fd)
    return pipes


def _limit_worker(liveness_pipe: IO[bytes]) -> None:
    """Exit with the parent even while decoding, limit memory, and disable core dumps, which would hold patient data."""
    import fcntl
    import resource

    # SIGIO arrives when the parent's end of the pipe closes. Either signal may be inherited as ignored or blocked.
    for fatal_signal in (signal.SIGIO, signal.SIGALRM):
        signal.signal(fatal_signal, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [fatal_signal])
    fcntl.fcntl(liveness_pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(liveness_pipe, fcntl.F_SETFL, os.O_ASYNC)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # The limit is already lower.
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_WORKER_BYTES, _MAX_WORKER_BYTES))
    with suppress(OSError):  # If memory runs out below the limit, the OOM killer picks the worker, not its parent.
        Path("/proc/self/oom_score_adj").write_text("1000")
