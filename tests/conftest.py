import contextlib
import os
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.helpers", "tests.survival", "tests.devices")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # The other tests compare with a CPU's bits, and fork their ranks, which fails once CUDA has started.
    if config.option.markexpr != "accelerator":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNEBOOK_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Each new process would compile tunebook again.
        for name in ("NPROC_PER_NODE", "NPUS_PER_NODE", "NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT"):
            patch.delenv(name, raising=False)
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
    from tunebook.core.device import device_count

    for kind in filter(device_count, ("npu", "cuda")):
        return kind
    pytest.skip("this needs an NPU, or a GPU and `-m accelerator`")


@pytest.fixture(params=["cpu", pytest.param("accelerator", marks=pytest.mark.accelerator)])
def cpu_or_accelerator(request, monkeypatch):
    """Flags for a run that is to agree with the stock model on a CPU."""
    if request.param == "cpu":
        return []
    monkeypatch.setattr("torch.backends.cudnn.allow_tf32", False)
    return ["--device", f"{request.getfixturevalue('accelerator')}:0", "--dtype", "fp32"]


def pytest_collection_finish():
    import tests.imports  # noqa: F401


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # The longest files start first, so that the two workers end together.
    items.sort(key=lambda item: item.path.stem not in ("test_demo", "test_training", "test_methods"))
    for item in items:
        if "accelerator" in item.fixturenames:
            item.add_marker("accelerator")
