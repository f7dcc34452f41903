"""Time the JAX function, a training step and the portable exports beside PyTorch, in milliseconds per call.

Needs torch, timm, iree-base-compiler and iree-base-runtime. MODEL is a timm network from networks.py.
Usage: python benchmarks/jax_routes.py MODEL.mnn SHAPE [ROUTE...], with a SHAPE such as 1,3,224,224
"""

import itertools
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from engines import ENGINES
from networks import TIMM
from turns import EngineProcess, measure_latencies

IREE_FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-opt-level=O3",
    "--iree-opt-data-tiling",
    "--iree-global-opt-use-im2col-for-convs",
]
LEARNING_RATE = 1e-6
ROUND_COUNT = 7


def open_jax_function(path, shape):
    import jax

    import mnnjax

    fn, params = mnnjax.load(path).to_jax()
    fn = jax.jit(fn)
    return lambda images: np.asarray(fn(params, {"image": images})["logits"])


def open_jax_training(path, shape):
    """The step is SGD on the cross-entropy with class 0."""
    import jax

    import mnnjax

    fn, params = mnnjax.load(path).to_jax()

    def compute_loss(params, images):
        return -jax.nn.log_softmax(fn(params, {"image": images})["logits"])[:, 0].mean()

    @partial(jax.jit, donate_argnums=0)
    def update_params(params, images):
        gradients = jax.grad(compute_loss)(params, images)
        return jax.tree.map(lambda weight, gradient: weight - LEARNING_RATE * gradient, params, gradients)

    def run_step(images):
        nonlocal params
        params = jax.block_until_ready(update_params(params, images))

    return run_step


def export_model(path, shape, format):
    import mnnjax

    with tempfile.TemporaryDirectory() as directory:
        mnnjax.load(path).export(Path(directory, "model"), {"image": shape}, format=format)
        return Path(directory, "model").read_bytes()


def open_jax_export(path, shape):
    import jax

    fn = jax.jit(jax.export.deserialize(bytearray(export_model(path, shape, "jax"))).call)
    return lambda images: np.asarray(fn({"image": images})["logits"])


def open_iree(path, shape):
    from iree import compiler, runtime

    code = compiler.compile_str(export_model(path, shape, "stablehlo"), extra_args=IREE_FLAGS)
    module = runtime.load_vm_flatbuffer(code, driver="local-task")
    return lambda images: module.main(images).to_host().copy()


def open_pytorch(path, shape, is_training=False):
    """Batch normalization is folded into the convolutions, as it is in the `.mnn` file."""
    import timm
    import torch

    network = timm.create_model(TIMM[path.stem], pretrained=True).eval()
    for parent in list(network.modules()):
        for (name, layer), (norm_name, norm) in itertools.pairwise(list(parent.named_children())):
            if isinstance(layer, torch.nn.Conv2d) and isinstance(norm, torch.nn.BatchNorm2d):
                setattr(parent, name, torch.nn.utils.fuse_conv_bn_eval(layer, norm))
                setattr(parent, norm_name, getattr(norm, "act", torch.nn.Identity()))
    optimizer = torch.optim.SGD(network.parameters(), LEARNING_RATE)

    def run_step(images):
        optimizer.zero_grad()
        (-network(torch.from_numpy(images)).log_softmax(-1)[:, 0].mean()).backward()
        optimizer.step()

    return run_step if is_training else torch.inference_mode()(lambda x: network(torch.from_numpy(x)).numpy())


def open_run(path, shape):
    import mnnjax

    return mnnjax.load(path)


ROUTES = {
    "run": open_run,
    "jit": open_jax_function,
    "jax_export": open_jax_export,
    "iree": open_iree,
    "pytorch": open_pytorch,
    "jax_step": open_jax_training,
    "pytorch_step": partial(open_pytorch, is_training=True),
}
# The worker processes import this module too. Their `path` is the pair (path, shape).
ENGINES |= {name: lambda route=route: lambda pair: route(*pair) for name, route in ROUTES.items()}


def main(path, shape, *names):
    shape = tuple(map(int, shape.split(",")))
    images = np.random.default_rng(0).standard_normal(shape, np.float32)
    with ExitStack() as stack:
        processes = {name: stack.enter_context(EngineProcess(name)) for name in names or ROUTES}
        outputs = [process.open_model((Path(path), shape), images) for process in processes.values()]
        for first, second in itertools.pairwise(output for output in outputs if output is not None):
            assert np.linalg.norm(first - second) < 1e-4 * np.linalg.norm(first)
        for name, seconds in measure_latencies(processes, ROUND_COUNT).items():
            print(f"{name:14} {seconds * 1e3:7.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
