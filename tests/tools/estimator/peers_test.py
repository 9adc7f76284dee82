"""With the stored constants, other projects' kernels are estimated near their published speeds."""

import tempfile
import unittest
from pathlib import Path

from estimator import peers
from estimator.calibration import HELD_OUT, TRACED, Calibration
from estimator.cards import Fit


class HeldOutFigures(unittest.TestCase):
    def test_flash_attention_and_triton(self):
        # Two kernels serve these. The others would take minutes to compile, and FlashInfer's needs nvcc.
        cheap = (peers.flash_attention, peers.triton)
        figures = [each for each in HELD_OUT if each.head_dim == 128 and each.causal and each.peer in cheap]
        with tempfile.TemporaryDirectory() as folder:
            calibration = Calibration(Path(folder))
            errors, traced = calibration.errors(figures, Fit.stored()), calibration.errors(TRACED[:1], Fit.stored())
        self.assertLess(traced["worst_error"], 0.15, traced)
        self.assertEqual(len(errors["figures"]), 6)
        self.assertLess(errors["mean_error"], 0.12, errors)
        self.assertLess(errors["worst_error"], 0.25, errors)


if __name__ == "__main__":
    unittest.main()
