"""Reads the kernels' machine code, for what ptxas may undo or break after the PTX that the simulator runs."""

import functools
import json
import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path
from typing import NamedTuple

import sass

KERNELGEN = os.environ["KERNELGEN"]
SCHEMA = Path(__file__).parents[2] / "specs/spec.schema.json"

# The specs of the kernel tests, whose compiles they share.
ATTENTION = {"op": "attention", "num_heads": 8, "num_kv_heads": 2, "page_size": 16}
PREFILLS = [
    *(ATTENTION | {"head_dim": size} for size in (64, 128, 256)),
    {"op": "attention", "num_heads": 2, "head_dim": 192, "v_head_dim": 128},
]
FP8 = ATTENTION | {"head_dim": 128, "kv_dtype": "fp8_e4m3"}
ODD_SIZES = {"op": "attention", "num_heads": 3, "num_kv_heads": 1, "head_dim": 72, "v_head_dim": 136, "page_size": 12}
VARIANTS = [
    ATTENTION | {"num_heads": 2, "num_kv_heads": 1, "head_dim": 256, "softcap": 50, "sliding_window": 4096},
    ATTENTION | {"num_kv_heads": 1, "head_dim": 64, "sinks": True, "sliding_window": 128},
    {"op": "attention", "num_heads": 3, "head_dim": 128, "alibi": True},
    {"op": "attention", "num_heads": 2, "num_kv_heads": 1, "head_dim": 128}
    | {"inputs": {"doc": "int32"}, "mask": "doc[q_pos] == doc[kv_pos]"},
]
MLA = {"op": "mla", "num_heads": 128, "scale": 0.135234, "page_size": 64}
SPARSE_MLA = MLA | {"kv_dtype": "fp8_block", "topk": 2048}
INDEXER = {"op": "dsa_index", "num_heads": 64, "topk": 2048, "page_size": 64}
KDA = {"op": "kda", "num_heads": 2, "head_dim": 128, "state_layout": "vk", "conv_width": 4, "output_norm": "sigmoid"}
CACHE = {"num_kv_heads": 2, "head_dim": 128, "page_size": 12}

# Each kernel that has wgmma, with its specs.
WARPGROUP_KERNELS = [
    *((spec, "attention_prefill") for spec in (*PREFILLS, FP8, ODD_SIZES, *VARIANTS)),
    (MLA, "mla_prefill"),
    (MLA, "mla_extend"),
    (SPARSE_MLA, "mla_sparse"),
    (INDEXER, "dsa_score"),
    (KDA, "kda_fused"),
    (KDA, "kda_summarise"),
]
EVERY_OPERATOR = [
    ATTENTION | {"head_dim": 128},
    ATTENTION | {"num_heads": 2, "num_kv_heads": 1, "head_dim": 64, "batch_invariant": True},
    MLA | {"num_heads": 16},
    SPARSE_MLA,
    INDEXER,
    KDA,
    {"op": "kv_append", "rope": "half", "num_heads": 8} | CACHE,
    {"op": "kv_gather"} | CACHE,
    {"op": "kv_copy_pages", "page_bytes": 4096},
    {"op": "kv_pack"},
    {"op": "merge_attention", "dtype": "fp16", "num_heads": 3, "head_dim": 64},
    {"op": "mla_append", "page_size": 12, "kv_dtype": "fp8_block"},
    {"op": "dsa_append", "page_size": 12},
    {"op": "dsa_gather", "page_size": 12},
    {"op": "dsa_slots", "page_size": 12, "page_stride": 36},
]
# These compile the same portable templates as sm_120, so one operator stands for all.
SIBLING_TARGETS = {"sm_90", "sm_100", "sm_103", "sm_110", "sm_121"}


class Kernel(NamedTuple):
    cubin: bytes
    registers: int  # that each thread starts with
    threads: int


def compiled(spec, target):
    """The spec's kernels, by name."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "spec.json")
        path.write_text(json.dumps(spec))
        command = [KERNELGEN, "compile", path, "--arch", target, "--emit", "ptx,cubin", "--out", folder, "--json"]
        report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        kernels = {}
        for kernel in report["kernels"]:
            (cubin,) = Path(folder).glob(f"{kernel['name']}-*.cubin")
            threads = int(re.search(r"\.maxntid (\d+)", cubin.with_suffix(".ptx").read_text())[1])
            kernels[kernel["name"]] = Kernel(cubin.read_bytes(), kernel["registers"], threads)
        return kernels


@functools.cache
def code_of(kernel, *, with_registers=True):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(kernel.cubin)
        return sass.read_code(file.name, with_registers=with_registers)


def listing_of(spec, name):
    return "\n".join(map(str, code_of(compiled(spec, "sm_90a")[name])))


def edited(code, index, **fields):
    return [*code[:index], code[index]._replace(**fields), *code[index + 1 :]]


def places_of(code, opcode):
    return [index for index, instruction in enumerate(code) if instruction.opcode.startswith(opcode)]


class Hopper(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.kernels = [(spec, name, compiled(spec, "sm_90a")[name]) for spec, name in WARPGROUP_KERNELS]

    def for_each_kernel(self, check):
        for spec, name, kernel in self.kernels:
            with self.subTest(name, spec=spec):
                check(kernel)

    def assert_asynchronous(self, code, mma_syncs=0):
        """Where ptxas serialises products, each one ends a group."""
        products = re.findall(r"[HQ]GMMA.*", code)
        self.assertGreaterEqual(len(products), 8)
        self.assertLessEqual(sum("gsb0" in product for product in products), len(products) / 4)
        self.assertEqual(code.count(" HMMA"), mma_syncs)
        self.assertNotRegex(code, r"\b(STL|LDL)\b")

    def test_prefill_has_tma_and_trades_registers(self):
        for spec in (*PREFILLS, FP8):
            with self.subTest(spec):
                code = listing_of(spec, "attention_prefill")
                self.assert_asynchronous(code)
                for instruction in ("UTMALDG", "USETMAXREG.DEALLOC", "USETMAXREG.TRY_ALLOC"):
                    self.assertIn(instruction, code)

    def test_exponentials_run_beside_the_product_with_the_values(self):
        for spec in (*PREFILLS, FP8, ODD_SIZES):
            with self.subTest(spec):
                code = listing_of(spec, "attention_prefill")
                (overlapped,) = re.findall(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", code, re.DOTALL)
                keys = int(re.search(r"HGMMA.64x(\d+)", code)[1])
                self.assertGreaterEqual(overlapped.count("MUFU.EX2"), 0.9 * keys / 2)

    def test_prefill_from_an_fp8_cache_waits_only_for_the_copies_of_its_queries(self):
        code = listing_of(FP8, "attention_prefill")
        # The loaders of the cache wait too, but only to exit.
        after_waits = re.findall(r"LDGDEPBAR.*?\b(EXIT|SYNCS|BRA)\b", code, re.DOTALL)
        self.assertEqual(sorted(after_waits), ["EXIT", "SYNCS"])
        # Shared memory has no bandwidth left for the left operands.
        self.assertNotRegex(code, r"HGMMA\S* R\d+, gdesc")

    def test_mla_and_the_indexer_use_wgmma(self):
        self.assert_asynchronous(listing_of(MLA, "mla_extend"))
        self.assert_asynchronous(listing_of(SPARSE_MLA, "mla_sparse"))
        self.assert_asynchronous(listing_of(INDEXER, "dsa_score"), mma_syncs=8)  # the Hadamard transform

    def test_the_indexer_sums_one_product_beside_the_next(self):
        code = listing_of(INDEXER, "dsa_score")
        (overlapped,) = re.findall(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", code, re.DOTALL)
        self.assertGreaterEqual(overlapped.count("FFMA"), 64)

    def test_mla_keeps_its_descriptors_in_uniform_registers(self):
        for spec, name in ((MLA, "mla_prefill"), (MLA, "mla_extend"), (SPARSE_MLA, "mla_sparse")):
            with self.subTest(name):
                code = listing_of(spec, name)
                self.assertEqual("UTMALDG" in code, spec is MLA)
                for group in re.findall(r"WARPGROUP.ARRIVE.*?gsb0", code, re.DOTALL):
                    self.assertNotIn("R2UR", group)

    def test_kda_waits_for_its_products_only_between_the_steps_of_a_chunk(self):
        code = listing_of(KDA, "kda_fused")
        self.assertEqual(code.count("HGMMA"), 12)
        self.assertEqual(re.findall(r"DEPBAR.LE gsb0, 0x(\d)", code), ["0", "0", "1", "0"])

    def test_the_checks_see_every_instruction_and_register(self):
        def check(kernel):
            code = code_of(kernel)
            reached = {instruction for instruction, _ in sass.walk(code, (), lambda _, state: state)}
            # A branch to itself and some padding follow the last instruction.
            self.assertEqual([other.name for other in code if other not in reached and other.name != "NOP"], ["BRA"])
            for instruction in reached:
                named = {int(number) for number in re.findall(r"\bR(\d+)", instruction.operands)}
                self.assertLessEqual(named, instruction.registers, instruction)
                if product := sass.product_of(instruction):
                    columns = int(re.search(r"64x(\d+)", instruction.opcode)[1]) if named else 0
                    self.assertEqual(len(product.accumulator), columns // 2, instruction)

        self.for_each_kernel(check)

    def test_no_register_of_a_product_in_flight_is_touched(self):
        self.for_each_kernel(lambda kernel: self.assertFalse(sass.touches_of_products_in_flight(code_of(kernel))))

    def test_any_wait_for_products_is_missed_if_it_lets_one_more_group_run(self):
        mla = [kernel for spec, _, kernel in self.kernels if spec["op"] == "mla"]

        def check(kernel):
            code = code_of(kernel)
            self.assertTrue(places_of(code, "WARPGROUP.DEPBAR"))
            for index in places_of(code, "WARPGROUP.DEPBAR"):
                # MLA's other waits free a part of a stage, or start the other warpgroup. They guard no register.
                if kernel in mla and sass.last_number(code[index]) != 0:
                    continue
                laxer = edited(code, index, operands=f"gsb0, {sass.last_number(code[index]) + 1:#x}")
                self.assertTrue(sass.touches_of_products_in_flight(laxer), code[index])

        self.for_each_kernel(check)

    def test_each_role_fits_its_registers(self):
        def check(kernel):
            self.assertFalse(sass.registers_past_the_limit(code_of(kernel), kernel.registers))
            # The simulator checks that the pool suffices, from this start. With less, a role would wait for ever.
            if places_of(code_of(kernel), "USETMAXREG"):
                self.assertEqual(kernel.registers, 65536 // kernel.threads // 8 * 8)

        self.for_each_kernel(check)

    def test_any_role_is_caught_with_too_few_registers(self):
        kernel = compiled(ATTENTION | {"head_dim": 128}, "sm_90a")["attention_prefill"]
        code = code_of(kernel)
        (shrink,), (grow,) = places_of(code, "USETMAXREG.DEALLOC"), places_of(code, "USETMAXREG.TRY_ALLOC")
        self.assertTrue(sass.registers_past_the_limit(edited(code, shrink, operands="0x10"), kernel.registers))
        self.assertTrue(sass.registers_past_the_limit(edited(code, grow, opcode="NOP"), kernel.registers))


def targets_that_launch_early():
    """From the list in the command's refusal, so that a new target is not left out."""
    refusal = subprocess.run([KERNELGEN, "compile", "-", "--arch", "none"], input="{}", capture_output=True, text=True)
    return [target for target, capability in re.findall(r"(sm_(\d+)\w?)", refusal.stderr) if int(capability) >= 90]


class DependencyWait(unittest.TestCase):
    def test_every_operator_and_target_is_listed(self):
        operators = json.loads(SCHEMA.read_text())["properties"]["op"]["enum"]
        self.assertEqual({spec["op"] for spec in EVERY_OPERATOR}, set(operators))
        self.assertLessEqual({"sm_90", "sm_90a", "sm_100", "sm_120"}, set(targets_that_launch_early()))

    def test_no_global_access_precedes_it(self):
        for target in targets_that_launch_early():
            for spec in EVERY_OPERATOR[:1] if target in SIBLING_TARGETS else EVERY_OPERATOR:
                for name, kernel in compiled(spec, target).items():
                    with self.subTest(name, target=target, spec=spec):
                        code = code_of(kernel, with_registers=False)
                        self.assertFalse(sass.early_accesses(code))
                        self.assert_caught_without_the_wait(code)

    def assert_caught_without_the_wait(self, code):
        (wait,) = places_of(code, "ACQBULK")
        found = sass.early_accesses(edited(code, wait, opcode="NOP"))
        self.assertTrue([access for access in found if "EXIT" not in access])
        # A global address goes with a descriptor, so this finds an opcode that the check does not know.
        accesses = {other.name for other in code if re.search(r"\bdesc\[", other.operands)}
        self.assertEqual([name for name in accesses if not sass.GLOBAL_ACCESS.fullmatch(name)], [])


def assembled(text):
    """Instructions end with a semicolon. Each uses just the registers that it names, but a wgmma uses four of each."""
    lines = [f"/*0*/ {part}" if part.endswith(";") else part.strip() for part in re.findall(r"[^:;]+[:;]", text)]
    code = []
    for instruction in sass.parse("\n".join(lines)):
        width = 4 if instruction.name == "HGMMA" else 1
        firsts = map(int, re.findall(r"\bR(\d+)", instruction.operands))
        code.append(instruction._replace(registers=frozenset(first + at for first in firsts for at in range(width))))
    return code


class Paths(unittest.TestCase):
    """Faults that the order of the listing hides, and right code that it makes look wrong."""

    def assert_caught(self, check, text, *, faulty, mended):
        """The text has a hole, written ?."""
        self.assertTrue(check(assembled(text.replace("?", faulty))), text)
        self.assertFalse(check(assembled(text.replace("?", mended))), text)

    def test_early_accesses(self):
        load = "LDG.E R0, desc[UR4][R2.64]"
        for text, faulty, mended in [
            ("?; ACQBULK; EXIT;", load, "LDC R0, c[0x0][0x210]"),
            ("?; ACQBULK; EXIT;", "@P0 STG.E desc[UR4][R2.64], R0", "@P0 STS [R2], R0"),
            ("?; ACQBULK; EXIT;", "UTMALDG.4D [UR8], [UR36]", "UTMACCTL.PF [UR8]"),
            ("?; ACQBULK; EXIT;", "@P0 EXIT", "PREEXIT"),
            (f"? ACQBULK; {load}; EXIT;", "@P0", ""),
            (f"? `(.L_x_0); ACQBULK; .L_x_0: {load}; EXIT;", "@P0 BRA", "BSSY B0,"),
            # A cold path, listed after the wait, that comes back before it.
            ("@P0 BRA `(.L_x_1); .L_x_0: ACQBULK; EXIT; .L_x_1: ?; BRA `(.L_x_0);", load, "NOP"),
            (f"BRA ?`(.L_x_1); .L_x_0: {load}; EXIT; .L_x_1: ACQBULK; BRA `(.L_x_0);", "P0, ", ""),
            ("CALL.REL.NOINC `($helper); ACQBULK; EXIT; $helper: ?; RET.REL.NODEC R4 `(kernel);", load, "NOP"),
        ]:
            self.assert_caught(sass.early_accesses, text, faulty=faulty, mended=mended)

    def test_products_in_flight(self):
        start, wait = "HGMMA R8, R4, gdesc[UR4], R8, gsb0", "WARPGROUP.DEPBAR.LE gsb0, 0x0"
        other, wait_for_older = "HGMMA R16, gdesc[UR4], R16, gsb0", "WARPGROUP.DEPBAR.LE gsb0, 0x1"
        for text, faulty, mended in [
            (f"{start}; MOV R0, ?; {wait}; EXIT;", "R11", "R12"),
            (f"{start}; MOV ?, R0; {wait}; EXIT;", "R7", "R3"),
            (f"{start}; ?; EXIT;", "NOP", wait),
            (f"{start}; {other}; {wait_for_older}; MOV R0, ?; {wait}; EXIT;", "R16", "R8"),
            # A wait does not cover products that were not committed.
            (f"HGMMA R8, gdesc[UR4], R8?; {wait}; MOV R0, R8; EXIT;", "", ", gsb0"),
            (f"{start}; HGMMA ?, gdesc[UR4], RZ, gsb0; {wait}; EXIT;", "R10", "R8"),
            (f"{start}; HGMMA R16, ?, gdesc[UR4], RZ, gsb0; {wait}; EXIT;", "R8", "R4"),
            (f"{start}; HGMMA ?, gdesc[UR4], RZ, gsb0; {wait}; EXIT;", "R4", "R16"),
            (f"{start}; ?; {wait}; .L_x_0: MOV R0, R8; EXIT;", "@P0 BRA `(.L_x_0)", "NOP"),
            # The next pass of a loop.
            (f".L_x_0: MOV ?, R0; {start}; @P0 BRA `(.L_x_0); {wait}; EXIT;", "R4", "R1"),
            # A cold path, listed after the wait.
            (f"{start}; @P0 BRA `(.L_x_1); .L_x_0: {wait}; EXIT; .L_x_1: MOV ?, R0; BRA `(.L_x_0);", "R9", "R1"),
        ]:
            self.assert_caught(sass.touches_of_products_in_flight, text, faulty=faulty, mended=mended)

    def test_registers_of_roles(self):
        check = functools.partial(sass.registers_past_the_limit, starting_registers=168)
        shrink, grow = "USETMAXREG.DEALLOC.CTAPOOL 0x28", "USETMAXREG.TRY_ALLOC.CTAPOOL UP0, 0xe8"
        roles = f"@P0 BRA `(.L_x_0); {shrink}; {{}}; EXIT; .L_x_0: {grow}; {{}}; EXIT; {{}}"
        call, helper = "CALL.REL.NOINC `($helper)", "$helper: MOV ?, R0; RET.REL.NODEC R4 `(kernel);"
        for text, faulty, mended in [
            (f"MOV ?, R0; {grow}; EXIT;", "R168", "R167"),
            (roles.format("MOV ?, R0", "MOV R231, R0", ""), "R40", "R39"),
            (roles.format("NOP", "MOV ?, R0", ""), "R232", "R231"),
            # The producer's cold path is listed after the consumer's code.
            (roles.format("@P1 BRA `(.L_x_1)", "NOP", ".L_x_1: MOV ?, R0; EXIT;"), "R40", "R39"),
            (roles.format('BRX R2 (*"BRANCH_TARGETS .L_x_1"*)', "NOP", ".L_x_1: MOV ?, R0; EXIT;"), "R40", "R39"),
            # Both call one function, and each returns to its own code.
            (roles.format(call, f"{call}; MOV R200, R0", helper), "R40", "R39"),
        ]:
            self.assert_caught(check, text, faulty=faulty, mended=mended)


if __name__ == "__main__":
    unittest.main()
