"""The one save that a process may have in the background."""

import logging
import threading
from concurrent.futures import Future

from shardwright import _core

_thread: threading.Thread | None = None


def start(snapshot: _core.Snapshot) -> "Future[None]":
    global _thread
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()  # A rank that cancelled would leave the others waiting.

    def write() -> None:
        try:
            snapshot.write()
        except BaseException as error:
            # Nobody may ever ask the future.
            logging.getLogger("shardwright").error("a save in the background failed: %s", error)
            future.set_exception(error)
        else:
            future.set_result(None)

    # No daemon, so that a program that ends first still gets its checkpoint.
    _thread = threading.Thread(target=write, name="shardwright-save", daemon=False)
    _thread.start()
    return future


def wait() -> None:
    if _thread is not None and _thread is not threading.current_thread():
        _thread.join()
