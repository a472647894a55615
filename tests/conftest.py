"""Runs the body of a test marked `ranks(n, ...)` on every rank of a world of each size n."""

import inspect

import pytest
from support.pool import Pool


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*sizes): run on every rank of worlds of these sizes")


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        metafunc.fixturenames.extend({"world", "pool"} - set(metafunc.fixturenames))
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
    test, fixtures = pyfuncitem.function, pyfuncitem.funcargs
    arguments = {name: fixtures[name] for name in inspect.signature(test).parameters}
    fixtures["pool"].run(world, test, **arguments)
    return True


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    workers = Pool(tmp_path_factory.mktemp("rendezvous"))
    yield workers
    workers.stop()
