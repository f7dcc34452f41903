"""Small graphs for the workbench's tests."""

import numpy as np
from oracle import noise

import mnnjax
from mnnjax import GraphBuilder
from mnnjax import schema as s

HOSTILE = (
    "<script>window.hacked=1</script>",
    "[red]x[/bold]",
    'a"><img src=x onerror="window.hacked=1">',
    "\x1b]0;title\x07\x1b[31mé\\\n",
)


def network(names=("a", "b", "c", "d"), *, batch=1, corrupt=None, **options):
    """Four convolutions of 6 channels on 8x8 images, with a Scale and a ReLU after the first."""
    b = GraphBuilder()
    x = b.convert(b.input("x", (batch, 6, 8, 8)), "NC4HW4", name="packed")
    for index, name in enumerate(names):
        weight = noise(6, 6, 3, 3, seed=index) / 6
        weight[1, 2, 1, 1] += name == corrupt
        x = b.conv(x, weight, noise(6, seed=index), pad=1, name=name)
        if index == 0:
            x = b.op("Scale", x, params=s.Scale(channels=6), scale=noise(6) + 2, bias=noise(6), name="scale")
            x = b.op("ReLU", x, name="relu")
    return mnnjax.load(b.build(b.convert(x, "NCHW", name="y"), metadata={names[0]: names[1]}), **options)


def with_custom_op(op="Extra", **attributes):
    """`y = Mystery(relu(x)) + 1`."""
    b = GraphBuilder()
    listed = tuple(s.Attribute(key=key, real=value) for key, value in attributes.items())
    params = getattr(s, op)(type="Mystery", attributes=listed)
    x = b.op(op, b.op("ReLU", b.input("x", (2, 3)), name="relu"), params=params, name="custom")
    return mnnjax.load(b.build(b.binary("ADD", x, np.float32(1), name="y")))


def reports(model):
    """Every kind of report, by name."""
    explained = model.explain()
    return {
        "summary": model.summary(),
        "drawing": model.draw(),
        "explanation": explained,
        "jaxpr": explained.jaxpr,
        "stablehlo": explained.stablehlo,
        "hlo": explained.hlo,
        "probe": model.probe(),
        "comparison": model.compare(
            {name: 2 * array for name, array in model.probe().items()}, model.sample_feeds()
        ),
        "profile": model.profile(seconds=0),
    }
