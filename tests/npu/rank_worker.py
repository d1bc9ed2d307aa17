"""tests/rank_worker.py, through the fused path."""

import runpy

from tests.npu import stand_ins
from tunebook.core.fused import attach

if __name__ == "__main__":
    stand_ins.install()
    attach.DEVICE_TYPE = "cpu"
    runpy.run_module("tests.rank_worker", run_name="__main__")
    assert all(stand_ins.calls[name] for name in [*stand_ins.STAND_INS, "empty expert"]), stand_ins.calls
