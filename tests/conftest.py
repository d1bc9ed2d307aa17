import contextlib
import fcntl
import os
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.helpers", "tests.survival", "tests.devices")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    from tunebook.core.model.bnb import import_bitsandbytes

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNEBOOK_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")
        for name in ("NPROC_PER_NODE", "NPUS_PER_NODE", "NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT"):
            patch.delenv(name, raising=False)
        import_bitsandbytes()  # before a test's own use of peft does, which would ask the hub for a kernel
        yield


@pytest.fixture
def hub(monkeypatch, tmp_path):
    from tests.hub import serving_hubs

    with serving_hubs(monkeypatch, tmp_path) as served:
        yield served


@pytest.fixture(scope="session", autouse=True)
def own_working_folder(tmp_path_factory):
    """Verbs without --save write into `runs/`."""
    with contextlib.chdir(tmp_path_factory.mktemp("cwd")):
        yield


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("TUNEBOOK_TEST_DATA"):
        pytest.skip("TUNEBOOK_TEST_DATA does not name the folder of real data")
    return Path(os.environ["TUNEBOOK_TEST_DATA"])


@pytest.fixture(scope="session")
def accelerator():
    from tunebook.core.hardware.device import device_count

    for kind in filter(device_count, ("npu", "cuda")):
        return kind
    pytest.skip("there is no NPU or GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """While a `timed` test runs, the other workers wait."""
    if not hasattr(item.config, "workerinput"):
        return (yield)
    shared = Path(item.config.option.basetemp).parent
    with (shared / "queue.lock").open("w") as queue, (shared / "cores.lock").open("w") as cores:
        fcntl.flock(queue, fcntl.LOCK_EX)  # so that no test overtakes a timed one that waits
        fcntl.flock(cores, fcntl.LOCK_EX if item.get_closest_marker("timed") else fcntl.LOCK_SH)
        fcntl.flock(queue, fcntl.LOCK_UN)
        try:
            return (yield)
        finally:
            fcntl.flock(cores, fcntl.LOCK_UN)  # A forked child may still have the file open.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # The longest files start first, so that the two workers end together.
    items.sort(key=lambda item: item.path.stem not in ("test_demo", "test_training", "test_methods"))
    for item in items:
        if "accelerator" in item.fixturenames:
            item.add_marker("accelerator")
