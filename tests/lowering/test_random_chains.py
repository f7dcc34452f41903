"""Random chains of ops, against MNN. MNNJAX_SEEDS sets how many."""

import os

import pytest
from oracle import assert_close, host_outputs, mnn_outputs, noise_feeds
from random_chains import drawn

import mnnjax
from mnnjax.frontend.format.saving import serialize

SEEDS = int(os.environ.get("MNNJAX_SEEDS", "16"))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_chain_matches_mnn(seed):
    graph = drawn(seed)
    data, feeds = serialize(graph), noise_feeds(graph)
    expected = mnn_outputs(graph, feeds)
    unmerged = mnnjax.load(data, skip_rules="all", layout="literal" if seed % 2 else "fast")
    for outputs in (mnnjax.load(data).run(feeds), unmerged.run(feeds), host_outputs(unmerged, feeds)):
        for name, reference in expected.items():
            assert_close(outputs[name], reference)
