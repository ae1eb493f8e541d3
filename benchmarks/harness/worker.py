"""Runs GPU work in a second process, so that a crash or a hang costs one case and not the run."""

import multiprocessing
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

_LONGEST_WAIT = 1e6  # Seconds. `poll` overflows a little beyond, so a longer limit is none.


class WorkerError(Exception):
    pass


class TooSlowError(WorkerError):
    pass


def reason(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


class Worker:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._running: tuple[BaseProcess, Connection] | None = None

    @property
    def running(self) -> bool:
        return self._running is not None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)`, or raise `WorkerError` with what went wrong."""
        if self._running is None:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            self._running = context.Process(target=_serve, args=(theirs,)), ours
            self._running[0].start()
            theirs.close()

        process, pipe = self._running
        kind = WorkerError

        try:
            pipe.send((function, arguments))

            if pipe.poll(self.timeout if self.timeout < _LONGEST_WAIT else None):
                result, failure = pipe.recv()
            else:
                kind, failure = TooSlowError, f"no result after {self.timeout:g} s"
        except (EOFError, OSError):
            process.join()
            failure = f"the process died with exit code {process.exitcode}"

        if failure is None:
            return result

        # A CUDA error would spoil every later call in the same process.
        self.close()

        raise kind(failure)

    def kill(self) -> None:
        """End the process. Unlike `close`, this may be called while another thread is in `call`."""
        if running := self._running:
            running[0].kill()

    def close(self) -> None:
        if self._running is not None:
            process, pipe = self._running
            process.kill()
            process.join()
            pipe.close()
            self._running = None


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C, and ends us.

    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return

        try:
            pipe.send((function(*arguments), None))
        except Exception as error:
            traceback.print_exc()
            pipe.send((None, reason(error)))
