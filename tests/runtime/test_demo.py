from oracle import assert_matches_mnn

import mnnjax
from mnnjax.runtime import demo


def test_demo_model_reads_digits_it_never_saw():
    images, labels = demo.samples()
    assert (mnnjax.load(demo.MODEL_PATH)(images).argmax(1) == labels).mean() >= 0.97
    assert demo.MODEL_PATH.stat().st_size < 100_000


def test_demo_model_is_a_file_that_mnn_runs():
    assert_matches_mnn(demo.MODEL_PATH, {"image": demo.samples()[0][:3]})
