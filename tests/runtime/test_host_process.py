"""What a model does to the process that runs it, and what an export reveals about that process."""

import gc
import os
import weakref
from pathlib import Path

import numpy as np
import pytest
from samples import run_in_new_process, wide

import mnnjax


def test_running_and_inspecting_initialize_no_jax_backend(tmp_path):
    code = """
        import sys, jax, jax.extend.backend, numpy as np, mnnjax, samples
        calls = []
        jax.extend.backend.register_backend_factory("accelerator", lambda: calls.append(1), priority=500)
        model = mnnjax.load(samples.classifier(batch=1))
        model(np.ones((3, 3, 6, 6)))
        mnnjax.load(samples.sized_by_data())(np.ones(100, np.int32))
        mnnjax.load(samples.count_down())([3])
        repr(model.outputs), model.summary(), model.merged(), model.compile().stablehlo()
        model.explain().jaxpr, model.probe(), model.export(sys.argv[1])
        model.export(sys.argv[1], {"x": (3, 3, 6, 6)}, format="stablehlo", platforms=["cuda"])
        jax.config.update("jax_num_cpu_devices", 3)
        print(len(calls))
    """
    assert run_in_new_process(code, tmp_path / "export", JAX_PLATFORMS="accelerator").strip() == "0"


@pytest.mark.skipif(os.name != "posix", reason="uses an interval timer")
def test_ctrl_c_interrupts_long_loop():
    code = """
        import signal, mnnjax, samples
        model = mnnjax.load(samples.count_down(), limits=mnnjax.Limits(loop_iterations=2**31))
        model([1])
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            model([1e30])
        except KeyboardInterrupt:
            import threading
            print([each.name for each in threading.enumerate() if "llvm" not in each.name], model([2]))
    """
    assert run_in_new_process(code).strip() == "['MainThread', 'mnnjax'] [0.]"


@pytest.mark.parametrize("format", ["mnnjax", "jax", "stablehlo"])
def test_export_contains_no_local_path(format, tmp_path):
    mnnjax.load(wide()).export(tmp_path / "export", {"x": (1, 160)}, format=format)
    contents = (tmp_path / "export").read_bytes()
    for path in (__file__, mnnjax.__file__, pytest.__file__):
        assert os.fsencode(Path(path).parent) not in contents


def test_dropped_model_frees_its_executable_without_garbage_collection():
    model = mnnjax.load(wide())
    model(np.ones((1, 160)))
    gc.collect()
    program = weakref.ref(model.compile({"x": (1, 160)}))
    del model
    assert program() is None


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        model = mnnjax.load(mnnjax.demo.MODEL_PATH)
        model(mnnjax.demo.samples()[0][:1])
        with pytest.raises(mnnjax.Error):
            model(np.zeros((1, 1, 1, 1)))
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
