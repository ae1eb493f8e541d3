"""Worker processes that last for the whole evaluation, since each takes many seconds to start."""

import concurrent.futures
import contextlib
import os
import queue
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import steps
from benchmarks.harness.worker import Worker, WorkerError

_MOST_WORKERS = 16
_BYTES_FOR_A_WORKER = 5 * 10**9
_FIRST_TIME = 3  # So many time limits, for a step that imports a package or builds one.


def default_size() -> int:
    memory = torch.cuda.get_device_properties(0).total_memory

    return max(1, min(len(os.sched_getaffinity(0)), _MOST_WORKERS, memory // _BYTES_FOR_A_WORKER))


class Pool:
    def __init__(self, size: int, timeout: float, log: Path) -> None:
        """`log` gets the traceback of each step that fails."""
        _share_caches()
        self.workers = [Worker(timeout) for _ in range(size)]
        self._timeout, self._log, self._closed = timeout, log, False
        self._met: dict[Worker, set[str]] = {}
        self._lock = threading.Lock()
        self._threads = concurrent.futures.ThreadPoolExecutor(size)
        self._free: queue.SimpleQueue[Worker] = queue.SimpleQueue()

        for worker in self.workers:
            self._free.put(worker)

    def submit(self, task: Callable[..., Any], *arguments: Any) -> concurrent.futures.Future[Any]:
        """Run `task(worker, *arguments)` in a thread, with a worker that is free."""

        def run() -> Any:
            worker = self._free.get()

            try:
                return task(worker, *arguments)
            finally:
                self._free.put(worker)

        return self._threads.submit(run)

    def call(
        self, worker: Worker, step: Callable[..., Any], *arguments: Any, rival: str = ""
    ) -> Any:
        """Return the step's result, or raise `WorkerError`. The worker outlives a plain error."""
        if self._closed:
            raise concurrent.futures.CancelledError

        if not worker.running:
            worker.timeout, self._met[worker] = self._timeout * _FIRST_TIME, {""}
            worker.call(steps.start)

        worker.timeout = self._timeout * (1 if rival in self._met[worker] else _FIRST_TIME)
        self._met[worker].add(rival)
        result = worker.call(steps.attempt, step, *arguments)

        if isinstance(result, steps.Failure):
            self._log.parent.mkdir(parents=True, exist_ok=True)

            with self._lock, self._log.open("a", encoding="utf-8") as log:
                print(step.__name__, *arguments, f"\n{result.trace}", file=log)

            raise WorkerError(result.reason)

        return result

    def release(self, worker: Worker) -> None:
        if worker.running:
            with contextlib.suppress(WorkerError):
                self.call(worker, steps.release)

    def close(self) -> None:
        self._closed = True

        for worker in self.workers:
            worker.kill()

        self._threads.shutdown(cancel_futures=True)

        for worker in self.workers:
            worker.close()


def _share_caches() -> None:
    # Where this is unset, Inductor moves Triton's cache in each process that it runs in.
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    os.environ.setdefault("TRITON_CACHE_DIR", f"{home}/.triton/cache")

    # What Triton's autotuner picks while the GPU is busy must not reach the disk.
    os.environ["TRITON_CACHE_AUTOTUNING"] = "0"

    # Both sides use plain fp32 scales. vLLM's experts have no argument for that.
    os.environ["VLLM_USE_DEEP_GEMM_E8M0"] = "0"
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")  # Its notices would split our lines.
    os.environ.setdefault("FLASHINFER_LOGGING_LEVEL", "error")
