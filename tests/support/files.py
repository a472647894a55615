"""A full disk, without one."""

import resource
from contextlib import contextmanager


@contextmanager
def files_limited_to(size):
    """A write past it fails as on a full disk, and Python ignores the signal."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
