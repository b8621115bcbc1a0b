"""Triton on the mock GPU."""

from types import SimpleNamespace

import torch


def compile_only():
    """Triton compiles for real. Its launcher asks for each tensor's address, as the real one does, and runs nothing."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.driver import CudaDriver

    def launcher(*_):
        return lambda *args: [value.data_ptr() for value in args if isinstance(value, torch.Tensor)]

    utils = SimpleNamespace(
        load_binary=lambda *_: (1, 1, 0, 0, 1024),
        unload_module=lambda *_: None,
        get_device_properties=lambda _: {"max_shared_mem": 1 << 20},
    )
    driver = object.__new__(CudaDriver)  # Inductor would replace one of another class.
    vars(driver).update(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        launcher_cls=launcher,
        utils=utils,
    )
    triton.runtime.driver.set_active(driver)
