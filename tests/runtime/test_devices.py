import pickle
import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from samples import classifier, run_in_new_process

import mnnjax
from mnnjax.runtime import demo


def test_run_computes_on_the_given_device():
    code = """
        import jax, numpy as np, mnnjax
        device = jax.devices()[1]
        images = mnnjax.demo.samples()[0][:4]
        expected = mnnjax.load(mnnjax.demo.MODEL_PATH)(images)
        model = mnnjax.load(mnnjax.demo.MODEL_PATH, device=device)
        for array in images, images.astype("float64"), *(jax.device_put(images, d) for d in jax.devices()):
            result = model(array)
            assert type(result) is np.ndarray and result.flags.writeable
            np.testing.assert_allclose(result, expected, atol=1e-5)

        def count_resident_arrays():
            return sum(array.devices() == {device} for array in jax.live_arrays())

        resident_count = count_resident_arrays()
        assert resident_count > len(model.to_jax()[1])
        assert list(model.run({"image": images}, ["logits"])) == ["logits"]
        assert count_resident_arrays() == resident_count
        print(model.with_params({}).device.id)
    """
    assert run_in_new_process(code, JAX_NUM_CPU_DEVICES="2").strip() == "1"


@pytest.mark.parametrize("device", ["no-such-platform", "", 0, None])
def test_invalid_device_raises_input_error(device):
    with pytest.raises(mnnjax.InputError, match="device"):
        mnnjax.load(classifier(1), device=device)


def test_device_model_rejects_tracers_and_pickling():
    model = mnnjax.load(classifier(1), device=jax.devices()[0])
    with pytest.raises(mnnjax.InputError, match="to_jax"):
        jax.jit(model.run)({"x": np.zeros((1, 3, 6, 6), np.float32)})
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(model)


# Gloo would listen on the address of the host name.
BIND_TO_LOOPBACK = """
import functools
from jaxlib import _jax
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
"""
SAVE_RESULTS = """
np.savez(f"{process_index}.npz", *jax.tree.leaves(jax.device_get(gradients)), logits=local_logits)
"""


def test_two_processes_match_one_process(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/devices.md").read_text()
    (script,) = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    shutil.copyfile(demo.MODEL_PATH, tmp_path / "model.mnn")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    command = [sys.executable, "-c", BIND_TO_LOOPBACK + script + SAVE_RESULTS, address, "2"]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda i: subprocess.run([*command, i], cwd=tmp_path, check=True, timeout=180), "01"))

    fn, params = mnnjax.load(demo.MODEL_PATH).to_jax(["logits"])
    images, labels = (array[:64] for array in demo.samples())

    def compute_loss(params):
        logits = fn(params, {"image": images})["logits"]
        return -jax.nn.log_softmax(logits.reshape(-1, 10))[np.arange(64), labels].mean(), logits

    gradients, logits = jax.jit(jax.grad(compute_loss, has_aux=True))(params)
    for process_index, expected_logits in enumerate(np.split(np.asarray(logits), 2)):
        with np.load(tmp_path / f"{process_index}.npz") as results:
            np.testing.assert_allclose(results["logits"], expected_logits, atol=1e-4)
            for index, expected in enumerate(jax.tree.leaves(gradients)):
                assert np.linalg.norm(results[f"arr_{index}"] - expected) < 1e-4 * np.linalg.norm(expected)
    assert mnnjax.load(tmp_path / "tuned.mnn").inputs.keys() == {"image"}
