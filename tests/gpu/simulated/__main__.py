"""python -m tests.gpu.simulated MODULE [arguments] runs the module as if there were a GPU."""

import runpy
import sys

from tests.gpu.simulated import device, kernels, runtime

if __name__ == "__main__":
    registered = device.install()
    runtime.install()
    kernels.install()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
