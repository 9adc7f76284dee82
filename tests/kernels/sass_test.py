"""Reads the machine code of the sm_90a kernels, for what ptxas may undo without changing a result."""

import json
import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

import nvidia

NVDISASM = next(path for root in nvidia.__path__ for path in Path(root).glob("*/bin/nvdisasm"))
# The specs of the kernel tests, whose compiles they share.
ATTENTION = {"op": "attention", "num_heads": 8, "num_kv_heads": 2, "page_size": 16}
PREFILLS = [
    *(ATTENTION | {"head_dim": size} for size in (64, 128, 256)),
    {"op": "attention", "num_heads": 2, "head_dim": 192, "v_head_dim": 128},
]
ODD_SIZES = {"op": "attention", "num_heads": 3, "num_kv_heads": 1, "head_dim": 72, "v_head_dim": 136, "page_size": 12}
MLA = {"op": "mla", "num_heads": 128, "scale": 0.135234, "page_size": 64}
INDEXER = {"op": "dsa_index", "num_heads": 64, "topk": 2048, "page_size": 64}


def machine_code(spec, kernel):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "spec.json")
        path.write_text(json.dumps(spec))
        command = [os.environ["KERNELGEN"], "compile", path, "--arch", "sm_90a", "--emit", "cubin", "--out", folder]
        subprocess.run(command, check=True, capture_output=True)
        (cubin,) = Path(folder).rglob(f"*{kernel}*.cubin")
        return subprocess.run([NVDISASM, "-c", cubin], check=True, capture_output=True, text=True).stdout


class HopperSass(unittest.TestCase):
    def assert_asynchronous(self, code):
        """Where ptxas serialises products, each one ends a group."""
        products = re.findall(r"[HQ]GMMA.*", code)
        self.assertGreaterEqual(len(products), 8)
        self.assertLessEqual(sum("gsb0" in product for product in products), len(products) / 4)
        self.assertNotRegex(code, r"\b(HMMA|STL|LDL)\b")

    def test_prefill_has_tma_and_trades_registers(self):
        for spec in PREFILLS:
            with self.subTest(spec):
                code = machine_code(spec, "attention_prefill")
                self.assert_asynchronous(code)
                for instruction in ("UTMALDG", "USETMAXREG.DEALLOC", "USETMAXREG.TRY_ALLOC"):
                    self.assertIn(instruction, code)

    def test_exponentials_run_beside_the_product_with_the_values(self):
        for spec in (*PREFILLS, ATTENTION | {"head_dim": 128, "kv_dtype": "fp8_e4m3"}, ODD_SIZES):
            with self.subTest(spec):
                code = machine_code(spec, "attention_prefill")
                (overlapped,) = re.findall(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", code, re.DOTALL)
                keys = int(re.search(r"HGMMA.64x(\d+)", code)[1])
                self.assertGreaterEqual(overlapped.count("MUFU.EX2"), 0.9 * keys / 2)

    def test_mla_and_the_indexer_use_wgmma(self):
        self.assert_asynchronous(machine_code(MLA, "mla_extend"))
        self.assert_asynchronous(machine_code(MLA | {"kv_dtype": "fp8_block", "topk": 2048}, "mla_sparse"))
        self.assert_asynchronous(machine_code(INDEXER, "dsa_score"))


if __name__ == "__main__":
    unittest.main()
