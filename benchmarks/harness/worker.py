"""Runs GPU work in a second process, so that a crash or a hang costs one case and not the run."""

import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any


class WorkerError(Exception):
    pass


class Worker:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._running: tuple[BaseProcess, Connection] | None = None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)`, or raise `WorkerError` with what went wrong."""
        if self._running is None:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            self._running = context.Process(target=_serve, args=(theirs,)), ours
            self._running[0].start()
            theirs.close()

        process, pipe = self._running

        try:
            pipe.send((function, arguments))

            if pipe.poll(self._timeout):
                result, failure = pipe.recv()
            else:
                failure = f"no result after {self._timeout:g} s"
        except (EOFError, OSError):
            process.join()
            failure = f"the process died with exit code {process.exitcode}"

        if failure is None:
            return result

        # A CUDA error would spoil every later call in the same process.
        self.close()

        raise WorkerError(failure)

    def close(self) -> None:
        if self._running is not None:
            process, pipe = self._running
            process.kill()
            process.join()
            pipe.close()
            self._running = None


def _serve(pipe: Connection) -> None:
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return

        try:
            pipe.send((function(*arguments), None))
        except Exception as error:
            traceback.print_exc()
            pipe.send((None, f"{type(error).__name__}: {error}".splitlines()[0][:200]))
