import pytest

from tests.npu import stand_ins
from tunebook.core import ascend
from tunebook.vlm.kernels import npu_fusion


@pytest.fixture(scope="session", autouse=True)
def no_real_torch_npu():
    if ascend.is_installed():
        pytest.skip("the stand-ins would collide with torch_npu; the tests marked `accelerator` check the real thing")


@pytest.fixture
def calls(monkeypatch):
    """Makes the CPU take the fused path, and counts the operators' calls."""
    stand_ins.install()
    stand_ins.calls.clear()
    npu_fusion._note_fallback.cache_clear()
    monkeypatch.setattr(npu_fusion, "DEVICE_TYPE", "cpu")
    return stand_ins.calls
