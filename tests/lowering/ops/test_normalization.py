import numpy as np
import pytest
from oracle import noise
from single_op import Input, SingleOp, float_input

from mnnjax.frontend import schema as s

X = noise(2, 6, 3, 5)
IMAGE, TURNED = Input(X, "NC4HW4"), Input(X, transposed=True)
SLOPE, BIAS, MEAN, VARIANCE = noise(6), noise(6, seed=1), noise(6, seed=2), noise(6, seed=3) ** 2
EPSILON = 0.01


def layer_norm(*inputs, weights=0, outputs=1, **fields):
    affine = {"gamma": noise(weights), "beta": noise(weights, seed=1)} if weights else {}
    params = s.LayerNorm(epsilon=EPSILON, **fields)
    return SingleOp("LayerNorm", *inputs, outputs=outputs, params=params, **affine)


def lrn(x, size, **fields):
    return SingleOp("LRN", x, params=s.LRN(local_size=size, alpha=0.7, **{"beta": 0.75} | fields))


def tokens(seed):
    return float_input(3, 8, 1, 1, seed=seed, layout="NC4HW4")


@pytest.mark.parametrize(
    "case",
    [
        SingleOp("Scale", IMAGE, params=s.Scale(channels=6), scale=SLOPE, bias=BIAS),
        SingleOp("Scale", float_input(2, 6, 5, layout="NC4HW4"), params=s.Scale(channels=6), scale=SLOPE),
        layer_norm(TURNED, weights=5, axis=(-1,)),
        layer_norm(TURNED, weights=15, axis=(2, 3), rms=True),
        layer_norm(Input(X), axis=(0, 3)),
        layer_norm(TURNED, weights=6, axis=(1,)),
        layer_norm(Input(X), weights=18, axis=(-3, -2)),
        layer_norm(TURNED, weights=30, axis=(-1,), group=3),
        layer_norm(tokens(0), weights=8, axis=(-1,)),
        layer_norm(tokens(0), tokens(1), outputs=2, weights=8, rms=True),
        SingleOp("Normalize", IMAGE, params=s.Normalize(epsilon=EPSILON), scale=SLOPE),
        SingleOp("Normalize", TURNED, params=s.Normalize(across_spatial=1), scale=SLOPE),
        lrn(IMAGE, 5),
        lrn(TURNED, 4, beta=0.4, bias=2),
        lrn(float_input(1, 24, 2, 2, layout="NC4HW4"), 19),
        lrn(IMAGE, 3, region_type=1),
    ],
    ids=str,
)
def test_matches_mnn(case):
    case.assert_outputs(tolerance=2e-5)


def affine(x, mean, variance):
    return (np.float64(x) - mean) / np.sqrt(variance + EPSILON) * SLOPE[:, None, None] + BIAS[:, None, None]


@pytest.mark.parametrize("op", ["BatchNorm", "InstanceNorm"])
def test_stored_and_fed_statistics(op):
    fields = {"params": s.BatchNorm(channels=6, epsilon=EPSILON), "slope": SLOPE, "bias": BIAS}
    expected = affine(X, MEAN[:, None, None], VARIANCE[:, None, None])
    SingleOp(op, IMAGE, mean=MEAN, variance=VARIANCE, **fields).assert_outputs(expected)
    mean, variance = noise(2, 6, 1, 1), noise(2, 6, 1, 1, seed=1) ** 2
    SingleOp(op, TURNED, Input(mean), Input(variance), **fields).assert_outputs(affine(X, mean, variance))


def test_instance_norm_finds_its_own_statistics():
    case = SingleOp("InstanceNorm", TURNED, params=s.BatchNorm(epsilon=EPSILON), slope=SLOPE, bias=BIAS)
    case.assert_outputs(affine(X, X.mean((2, 3), keepdims=True), X.var((2, 3), keepdims=True)))


@pytest.mark.parametrize("fused", [False, True])
def test_group_norm(fused):
    shift = noise(2, 6)
    groups = np.float64(X + fused * shift[..., None, None]).reshape(2, 3, -1)
    centred = (groups - groups.mean(2, keepdims=True)).reshape(X.shape)
    expected = affine(centred, 0, groups.var(2).repeat(2, 1)[..., None, None])
    params = s.GroupNorm(group=3, epsilon=EPSILON, swish=fused)
    case = SingleOp(
        "GroupNorm", *([TURNED, Input(shift)] if fused else [IMAGE]), params=params, gamma=SLOPE, beta=BIAS
    )
    case.assert_outputs(expected / (1 + np.exp(-expected)) if fused else expected)


def test_normalize_shares_one_scale():
    case = SingleOp("Normalize", IMAGE, params=s.Normalize(channel_shared=1), scale=[20.0])
    case.assert_outputs(20 * X / np.linalg.norm(np.float64(X), axis=1, keepdims=True))


def test_packed_layer_norm_covers_every_pixel():
    layer_norm(IMAGE).assert_outputs(
        (X - X.mean(1, keepdims=True)) / np.sqrt(X.var(1, keepdims=True) + EPSILON)
    )


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (layer_norm(Input(X), weights=4, axis=(-1,)), "expected 4 elements .* got 5"),
        (SingleOp("GroupNorm", IMAGE, params=s.GroupNorm(group=4)), "4 groups"),
        (SingleOp("BatchNorm", IMAGE), "mean is missing"),
        (lrn(IMAGE, 0), "local_size, got 0"),
    ],
    ids=str,
)
def test_rejections(case, message):
    case.assert_raises(message)
