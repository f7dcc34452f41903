"""Trains the bundled digit classifier and writes it to runtime/demo/. Needs scikit-learn."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.example_libraries.optimizers import adam
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import mnnjax
from mnnjax import schema as s
from mnnjax.frontend.format.saving import serialize
from mnnjax.runtime import demo

STEPS, BATCH = 800, 64
KERNELS = {"conv1": (14, 1, 3, 3), "conv2": (30, 14, 3, 3), "conv3": (30, 1, 3, 3), "head": (10, 480, 1, 1)}


def initial_parameters(rng):
    parameters = {"conv2/scale": np.ones(30)}
    for name, shape in KERNELS.items():
        parameters[name] = rng.standard_normal(shape) * np.sqrt(2 / np.prod(shape[1:]))
        parameters[f"{name}/bias"] = np.zeros(shape[0])
    return jax.tree.map(jnp.float32, parameters)


def logits(p, x):
    def conv(x, name):
        groups = x.shape[1] // p[name].shape[1]
        kernel = p[name] if groups == 1 else p[name] * jnp.eye(groups)[:, :, None, None]
        return jax.lax.conv(x, kernel, (1, 1), "SAME")

    def channels(name):
        return p[name][:, None, None]

    x = jax.nn.relu(conv(x, "conv1") + channels("conv1/bias"))
    x = jax.nn.relu(conv(x, "conv2") * channels("conv2/scale") + channels("conv2/bias"))
    x = x.reshape(-1, 30, 4, 2, 4, 2).max((3, 5))
    x = jax.nn.relu(conv(x, "conv3") + channels("conv3/bias"))
    return x.reshape(len(x), -1) @ p["head"][:, :, 0, 0].T + p["head/bias"]


def train(images, labels, rng):
    start, update, parameters_of = adam(lambda step: 4e-3 * (1 - step / STEPS))

    def loss(parameters, x, y):
        return -jnp.take_along_axis(jax.nn.log_softmax(logits(parameters, x)), y[:, None], 1).mean()

    @jax.jit
    def advance(step, state, x, y):
        return update(step, jax.grad(loss)(parameters_of(state), x, y), state)

    state = start(initial_parameters(rng))
    for step in range(STEPS):
        rows = rng.integers(len(images), size=BATCH)
        noisy = images[rows] + 0.15 * rng.standard_normal((BATCH, 1, 8, 8), np.float32)
        state = advance(step, state, noisy, labels[rows])
    return jax.tree.map(np.asarray, parameters_of(state))


def graph(p):
    """The network with the detours that a converter leaves, so that the merge rules have work to do."""
    b = mnnjax.GraphBuilder()

    def relu(x, name):
        return b.op("ReLU", x, params=s.Relu(), name=name)

    def reshape(x, dims, name):
        return b.op("Reshape", x, params=s.Reshape(dims=dims), name=name)

    x = b.convert(b.input("image", (None, 1, 8, 8)), "NC4HW4", name="image/packed")
    x = b.convert(b.conv(x, p["conv1"], pad=1, name="conv1"), "NCHW", name="conv1/unpacked")
    bias = b.constant(p["conv1/bias"].reshape(1, -1, 1, 1), name="conv1/bias")
    x = b.convert(relu(b.binary("ADD", x, bias, name="conv1/add"), "relu1"), "NC4HW4", name="relu1/packed")
    x = b.conv(x, p["conv2"], pad=1, name="conv2")
    affine = {"scale": p["conv2/scale"], "bias": p["conv2/bias"]}
    x = relu(b.op("Scale", x, params=s.Scale(channels=30), name="conv2/scale", **affine), "relu2")
    x = b.op("Pooling", x, params=s.Pool(kernel_x=2, kernel_y=2, stride_x=2, stride_y=2), name="pool")
    x = b.conv(x, p["conv3"], p["conv3/bias"], pad=1, group=30, relu=True, name="conv3")
    x = reshape(b.convert(x, "NCHW", name="conv3/unpacked"), (-1, 480), "features")
    x = b.convert(reshape(x, (-1, 480, 1, 1), "head/rows"), "NC4HW4", name="head/packed")
    x = b.convert(b.conv(x, p["head"], p["head/bias"], name="head"), "NCHW", name="head/unpacked")
    x = b.op("Softmax", reshape(x, (-1, 10), "logits"), params=s.Axis(axis=1), name="probabilities")
    credit = "Optical Recognition of Handwritten Digits, E. Alpaydin and C. Kaynak, UCI, CC BY 4.0"
    return b.build(x, metadata={"training_data": credit})


def main():
    digits = load_digits()
    counts = digits.images[:, None].astype(np.uint8)
    seen, unseen, seen_labels, labels = train_test_split(
        counts, digits.target, test_size=0.2, stratify=digits.target, random_state=0
    )
    parameters = train(np.float32(seen / demo.INK_LEVELS), seen_labels, np.random.default_rng(0))
    demo.MODEL_PATH.write_bytes(serialize(graph(parameters)))
    rows = np.stack([np.flatnonzero(labels == digit)[:10] for digit in range(10)], 1).ravel()
    np.savez_compressed(demo.SAMPLES_PATH, images=unseen[rows], labels=labels[rows].astype(np.uint8))
    guesses = mnnjax.load(demo.MODEL_PATH)(unseen / demo.INK_LEVELS).argmax(1)
    print(f"{(guesses == labels).sum()} of {len(labels)} held-out digits are right")


if __name__ == "__main__":
    main()
