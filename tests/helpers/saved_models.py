"""Checks of saved models."""

from oracle import assert_close, mnn_outputs

import mnnjax


def assert_mnn_agrees(model, directory, *feeds):
    model.save(directory / "saved.mnn")
    for each in feeds:
        expected = model.run(each)
        for outputs in (
            mnn_outputs(directory / "saved.mnn", each),
            mnnjax.load(directory / "saved.mnn").run(each),
        ):
            for name, array in outputs.items():
                assert_close(array, expected[name], 1e-4)
    return mnnjax.load(directory / "saved.mnn")


def encodings(model):
    return {(node.name, f): w.encoding for node in model.graph.nodes for f, w in node.weights.items()}
