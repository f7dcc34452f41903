"""A small trained digit classifier, and handwritten digits that it was not trained on.

The digits come from "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998),
UCI Machine Learning Repository, CC BY 4.0, as scikit-learn ships them. `benchmarks/train_demo.py` makes
both files.
"""

from pathlib import Path

import numpy as np

MODEL_PATH = Path(__file__).with_name("digits.mnn")
SAMPLES_PATH = Path(__file__).with_name("samples.npz")
INK_LEVELS = 16  # the data set counts the inked dots in each 4x4 block


def samples() -> tuple[np.ndarray, np.ndarray]:
    """Images as float32 [100,1,8,8], from 0 (paper) to 1 (ink), and their labels: 0 to 9, ten times over."""
    with np.load(SAMPLES_PATH) as stored:
        return stored["images"].astype(np.float32) / INK_LEVELS, stored["labels"].astype(np.int32)
