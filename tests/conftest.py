"""Runs the body of a test marked `ranks(n, ...)` on every rank of a world of each size n."""

import inspect
import os

import pytest

from support.pool import Pool

POOL = pytest.StashKey[Pool]()


def pytest_configure(config):
    os.environ["SHARDWRIGHT_CALIBRATION"] = ""  # Plans must not depend on this machine's.
    config.addinivalue_line("markers", "ranks(*sizes): run on every rank of worlds of these sizes")
    config.stash[POOL] = Pool()
    config.add_cleanup(config.stash[POOL].stop)


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        if "world" not in metafunc.fixturenames:
            metafunc.fixturenames.append("world")
        metafunc.parametrize("world", marker.args, ids="{}ranks".format)


def world_of(item):
    return item.callspec.params["world"] if item.get_closest_marker("ranks") else 0


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    # A change of world size costs a new process group.
    items.sort(key=world_of)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not (world := world_of(pyfuncitem)):
        return None
    test, fixtures = pyfuncitem.function, pyfuncitem.funcargs | {"world": world}
    arguments = {name: fixtures[name] for name in inspect.signature(test).parameters}
    pyfuncitem.config.stash[POOL].run(world, test, **arguments)
    return True


@pytest.fixture
def pool(pytestconfig):
    """For tests that compare results across world sizes."""
    return pytestconfig.stash[POOL]
