"""The estimator's parts, on machine code and accesses that are small enough to work out."""

import os
import tempfile
import unittest
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path
from unittest import mock

from estimator import tracing
from estimator.bounds import queued
from estimator.cards import CARDS, Fit
from estimator.errors import EstimateError
from estimator.l2 import Read, missed_keys
from estimator.pipes import cost_of
from estimator.profiles import Tiles, read_profile
from estimator.sass import Code, read_listing
from estimator.sweep import holds
from estimator.work import Kernel, Lengths

H100 = CARDS["H100"]
MMA = "HMMA.16816.F32.BF16 R4, R8, R12, R4"
COPY = "LDGSTS.E.BYPASS.128 [R1], desc[UR4][R2.64]"


def line(text, stall=1, writes=7, waits=0):
    """As nvdisasm prints an instruction, with its upper word below it."""
    upper = (stall | writes << 5 | 7 << 8 | waits << 11) << 41
    return f"/*0000*/ {text} ; /* 0x{0:016x} */\n /* 0x{upper:016x} */"


def code_of(*lines):
    return Code("\n".join(each if "\n" in each or each.endswith(":") else line(each) for each in lines))


def cost(*lines, in_step=1):
    return cost_of(code_of(*lines).instructions, H100, in_step)


class Costs(unittest.TestCase):
    def test_the_control_bits_of_a_real_instruction(self):
        listing = "/*0440*/ LDG.E R0, desc[UR52][R2.64+0x4] ; /* 0x0000043402007981 */\n /* 0x002ea2000c1e1900 */"
        (load,) = Code(listing).instructions
        self.assertEqual((load.stall, load.writes, load.reads, load.waits), (1, 2, None, (1,)))

    def test_only_loads_that_depend_on_each_other_are_trips(self):
        load, use = line("LDG.E R0, [R2]", writes=0), line("FADD R1, R0, R0", stall=4, waits=1)
        self.assertEqual(cost(load, load, use)[1:], (H100.l2_latency + 5, 0, 1))
        self.assertEqual(cost(load, use, load, use)[1:], (2 * (H100.l2_latency + 4), 0, 2))

    def test_wgmma_reads_its_operands_and_runs_beside_its_warp(self):
        product, wait = "HGMMA.64x128x16.F32.BF16 R24, {}gdesc[UR4], R24, gsb0", "WARPGROUP.DEPBAR.LE gsb0, 0x0"
        # Four warps read 4 KiB of B, and 2 KiB of A unless they hold it.
        self.assertEqual(cost(product.format("")).pipes, {"issue": 1, "tensor": 64, "shared memory": 12})
        self.assertEqual(cost(product.format("R8, ")).pipes["shared memory"], 8)
        work = [line("FADD R1, R0, R0", stall=10)] * 5
        self.assertEqual(cost(product.format(""), *work, wait).lone + 50, cost(product.format(""), wait, *work).lone)

    def test_warps_in_step_wait_for_each_other_at_a_pipe(self):
        path = [line("MUFU.EX2 R0, R0", writes=0)] * 10 + [line("FADD R1, R0, R0", waits=1)]
        self.assertEqual([cost(*path, in_step=warps).lone for warps in (4, 8)], [80 + 29 + 1, 160 + 29 + 2])

    def test_a_queue_lies_between_its_bounds(self):
        self.assertEqual(queued(lone=100, demand=40, groups=1), 100)
        self.assertEqual(queued(lone=100, demand=40, groups=2), 116)
        self.assertAlmostEqual(queued(lone=100, demand=40, groups=20), 800, places=3)


class Roles(unittest.TestCase):
    TILES = Tiles(warps=1, pass_flops=4096, pass_bytes=4096, query_bytes=0, output_bytes=0)

    def streaming(self, groups_left):
        """A loop with a rolled copy, and a mask that most passes skip."""
        return code_of(
            "NOP",
            *(".L_x_0:", "NOP", ".L_x_1:", COPY, "@P0 BRA `(.L_x_1)", line("LDGDEPBAR", writes=0)),
            *(f"DEPBAR.LE SB0, {groups_left:#x}", MMA, "@P1 BRA `(.L_x_2)", line("FSEL R4, R4, R5, P2", stall=15)),
            *(".L_x_2:", "@P3 BRA `(.L_x_0)", "EXIT"),
        )

    def test_a_pass_repeats_its_copies_and_skips_its_mask(self):
        profile = read_profile(self.streaming(0), H100, self.TILES)
        self.assertEqual(profile.main.cost.pipes["issue"], 6 + 2 * 4096 // 512)
        self.assertNotIn("ALU", profile.main.cost.pipes)
        self.assertIn("ALU", profile.masked.pipes)

    def test_copies_in_flight_share_the_latency(self):
        serial, pipelined = (read_profile(self.streaming(left), H100, self.TILES).main for left in (0, 2))
        self.assertEqual((serial.passes_in_flight, pipelined.passes_in_flight), (1, 3))
        self.assertEqual(serial.from_dram, serial.cost.lone + H100.dram_latency)
        self.assertAlmostEqual(pipelined.from_dram, H100.dram_latency / 3, delta=20)

    def test_a_loop_that_is_not_the_tiles_is_refused(self):
        with self.assertRaisesRegex(EstimateError, "0.50 times a tile's products"):
            read_profile(self.streaming(0), H100, self.TILES._replace(pass_flops=8192))
        with self.assertRaisesRegex(EstimateError, "no loop with an mma"):
            read_profile(code_of(MMA, "EXIT"), H100, self.TILES)


class Tracer(unittest.TestCase):
    """One SM, with true stall counts and no power limit. Constant 0x210 is the address of a tensor."""

    def run_code(self, *lines, warps=1, blocks=1):
        listing = read_listing("\n".join(each if "\n" in each or each.endswith(":") else line(each) for each in lines))
        argument = {"hex": "00" * 8, "addresses": [{"offset": 0, "tensor": "x", "addend": 0}], "maps": []}
        with (
            tempfile.NamedTemporaryFile() as cubin,
            mock.patch.multiple(
                tracing,
                listing_of=lambda _: listing,
                constant_banks=lambda _: {0: bytes(0x218)},
                cached=lambda _, run: run(),
            ),
        ):
            launch = tracing.TracedLaunch(
                Kernel("k", Path(cubin.name), 32 * warps, 32, 200 << 10), (blocks, 1, 1), argument
            )
            tracer, card = (
                tracing.tracer_for(Path(os.environ["KERNELGEN"])),
                replace(H100, sms=1, megahertz=1, launch_us=0),
            )
            return tracing.trace(tracer, [launch], [tracing.Tensor("x", 1 << 20)], card, Fit(1, 0))[0]

    def test_a_loop_turns_as_its_counter_says_and_blocks_follow_each_other(self):
        head = "S2R R0, SR_CTAID.X", "IMAD R0, R0, 0x64, RZ", ".L_x_0:", line("IADD3 R0, R0, -0x1, RZ", stall=8)
        tail = "ISETP.GE.AND P0, PT, R0, RZ, PT", "@P0 BRA `(.L_x_0)", "EXIT"
        self.assertAlmostEqual(self.run_code(*head, *tail, blocks=2).estimated_us, 10 * (1 + 101) + 2 * 3, delta=4)

    def test_a_sample_finds_runs_of_long_blocks_and_of_idle_ones(self):
        start = "S2R R0, SR_CTAID.X", "IADD3 R0, R0, -0x12c, RZ", "MOV R1, 0x2000"
        loop = ".L_x_0:", MMA, "IADD3 R1, R1, -0x1, RZ", "ISETP.GT.AND P0, PT, R1, RZ, PT", "@P0 BRA `(.L_x_0)", "EXIT"
        for guard, busy in (("@!P1", 16), ("@P1", 1008)):
            launch = self.run_code(*start, "ISETP.LT.U32.AND P1, PT, R0, 0x10, PT", f"{guard} EXIT", *loop, blocks=1024)
            self.assertEqual((launch.busy_blocks, launch.mma_flops), (busy, busy * 0x2000 * 4096))
            self.assertLess(launch.traced_blocks, 512)
        alternating = self.run_code(*start, "LOP3.LUT P1, RZ, R0, 0x10, RZ, 0xc0, !PT", "@P1 EXIT", *loop, blocks=192)
        self.assertEqual(alternating.busy_blocks, 96)

    def test_bank_conflicts_take_wavefronts(self):
        def wavefronts(stride):
            code = "S2R R0, SR_LANEID", f"IMAD R0, R0, {stride:#x}, RZ", "LDS R1, [R0]", "EXIT"
            return self.run_code(*code).bounds_us["shared memory"]

        self.assertEqual([wavefronts(stride) for stride in (0, 4, 8, 128, 132)], [1, 1, 2, 32, 1])

    def test_a_warp_waits_at_an_mbarrier_for_another_warps_copy(self):
        start = "S2R R0, SR_TID.X", "ISETP.GE.AND P0, PT, R0, 0x20, PT", "UMOV UR4, 0x1fffc0"
        init = "@!P0 SYNCS.EXCH.64 URZ, [URZ+0x400], UR4", "BAR.SYNC 0x0", "@P0 BRA `(.L_x_0)"
        loader = "LDC.64 R2, c[0x0][0x210]", COPY, "ARRIVES.LDGSTSBAR.64.ARVCNT [URZ+0x400]", "EXIT"
        consumer = ".L_x_0:", "SYNCS.PHASECHK.TRANS64.TRYWAIT P1, [URZ+0x400], RZ", "EXIT"
        _, waiting = self.run_code(*start, *init, *loader, *consumer, warps=2).roles
        self.assertAlmostEqual(waiting["cycles"]["awaiting memory"], H100.dram_latency + 20, delta=10)
        with self.assertRaisesRegex(EstimateError, "deadlocked; warp 1 waits at 0x70"):
            self.run_code(*start, *init, "EXIT", *consumer, warps=2)

    def test_what_it_does_not_know_is_refused(self):
        for text in ("DFMA R0, R2, R4, R6", "S2R R0, SR_VIRTID", "MOV R0, c[0x3][0x0]", "CS2R R0, SR_CLOCKLO"):
            with self.assertRaisesRegex(EstimateError, "cannot trace k: .* at 0x0: the tracer does not know"):
                self.run_code(text, "EXIT")


def lru_misses(reads, capacity):
    accesses = sorted((read.phase + key, read.stream, key) for read in reads for key in range(read.begin, read.end))
    cache, misses = OrderedDict(), 0
    for _, *entry in accesses:
        misses += not cache.pop(tuple(entry), False)
        cache[tuple(entry)] = True
        if len(cache) > capacity:
            cache.popitem(last=False)
    return misses


class L2(unittest.TestCase):
    def test_it_follows_a_true_lru_cache(self):
        def passes(lag):
            """Four blocks go through 1,000 keys again and again, in pairs that are `lag` apart."""
            return [
                Read(2 * turn + pair, 1000 * turn + late, 0, 1000)
                for turn in range(8)
                for pair in range(2)
                for late in (0, lag)
            ]

        parts = [Read(0, 0, 0, 600), Read(0, 10, 400, 1000), Read(0, 20, 100, 800), Read(0, 700, 300, 500)]
        for reads, duration, misses in ((passes(20), 8020, 16000), (passes(300), 8300, 32000), (parts, 1200, 1200)):
            self.assertEqual(lru_misses(reads, 200), misses)
            self.assertEqual(missed_keys(reads, duration, capacity=200, other=0), misses)

    def test_other_traffic_takes_room(self):
        reads = [Read(0, 0, 0, 1000), Read(0, 100, 0, 1000)]
        self.assertEqual([missed_keys(reads, 1100, 200, other) for other in (0, 1000)], [1000, 2000])


class Sizes(unittest.TestCase):
    def test_a_batch_is_larger_only_if_every_sequence_is(self):
        chunk, decode = Lengths(512, 8192), Lengths(1, 4096)
        self.assertTrue(holds([chunk, decode], [decode, decode]))
        self.assertFalse(holds([chunk], [decode, decode]))
        self.assertFalse(holds([chunk], [Lengths(1, 8193)]))


if __name__ == "__main__":
    unittest.main()
