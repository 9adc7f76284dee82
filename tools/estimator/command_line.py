"""The arguments of tools/estimate, and what it prints."""

import argparse
import importlib.util
import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from estimator import calibration, report, sweep
from estimator.cards import CARDS, Fit, card_for
from estimator.errors import EstimateError
from estimator.layers import LAYERS, SMALL_LAYERS
from estimator.program import Operator, estimate_call
from estimator.tracing import DEFAULT_PROGRAM

EPILOG = "`estimate sweep` checks many serving shapes, and `estimate calibrate` fits the constants. Both take --help."
LISTED_MISSES = 20


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f'is "{text}", but must be a positive integer')
    return int(text)


def parser_for(command: str, description: str, *, plans: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=command, description=description)
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of text")
    if plans:
        parser.add_argument("--card", choices=CARDS, help="the GPU (default: H100, if it runs the target)")
        parser.add_argument("--program", type=Path, default=DEFAULT_PROGRAM, help="the kernelgen command")
    return parser


def estimate_command(arguments: Sequence[str]) -> int:
    parser = parser_for("estimate", "Estimates the time of a spec's calls, with no GPU.")
    parser.epilog = EPILOG
    parser.add_argument("spec", help="a JSON file, or - for standard input")
    parser.add_argument("--shape", action="append", required=True, help="one call; repeat it for more")
    parser.add_argument("--no-hints", action="store_true", help="call without max_q_len and max_kv_len")
    parser.add_argument("--table-pages", type=positive, metavar="N", help="the least width of block_table")
    parser.add_argument("--arch", help="the target (default: the card's)")
    parser.add_argument("--sm-count", type=positive, metavar="N", help="the SMs (default: the card's)")
    parser.add_argument("--lines", type=positive, default=0, metavar="N", help="a traced role's N longest source lines")
    options = parser.parse_args(arguments)
    card = card_for(options.card, options.arch)
    card = replace(card, sms=options.sm_count or card.sms)
    try:
        spec = sys.stdin.read() if options.spec == "-" else Path(options.spec).read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise EstimateError(f"cannot read {options.spec}: {error}") from error
    with Operator(options.program, spec, card, options.arch) as operator:
        calls = operator.calls(options.shape, hints=not options.no_hints, table_pages=options.table_pages)
        estimates = [estimate_call(call, card, Fit.stored()) for call in calls]
    if options.json:
        facts = {"estimated": True, "card": card.name, "arch": operator.arch, "sms": card.sms}
        print(json.dumps(facts | {"results": [each.json(options.lines) for each in estimates]}, indent=1))
    else:
        print(report.heading(card), *(report.text_of(each, options.lines) for each in estimates), sep="\n\n")
    return 0


def sweep_command(arguments: Sequence[str]) -> int:
    parser = parser_for("estimate sweep", "Estimates many serving shapes, and lists misses. A cliff makes it exit 1.")
    parser.add_argument("--small", action="store_true", help="fewer models and shapes, and no peer")
    parser.add_argument("--model", action="append", choices=LAYERS, help="only this one; repeat it for more")
    parser.add_argument("--no-peer", action="store_true", help="do not compile and estimate flash-attn-4")
    parser.add_argument("--all", action="store_true", help=f"list all misses, not each rule's worst {LISTED_MISSES}")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw a .png or .svg; it needs Matplotlib")
    options = parser.parse_args(arguments)
    if options.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs Matplotlib; run `pip install matplotlib`")
    if options.chart and not (options.chart.suffix in (".png", ".svg") and options.chart.parent.is_dir()):
        parser.error(f"--chart: {options.chart} must be a .png or .svg file in a folder that exists")
    card = card_for(options.card, None)
    models = list(dict.fromkeys(options.model or (SMALL_LAYERS if options.small else LAYERS)))
    with_peer = not options.small and not options.no_peer and "sm_90a" in card.arches
    points = list(sweep.sweep(options.program, card, models, small=options.small, with_peer=with_peer))
    misses = sweep.misses(points)
    if options.json:
        print(json.dumps({"estimated": True, "card": card.name} | sweep.json_of(points, misses)))
    else:
        print(sweep.text_of(card, points, misses, None if options.all else LISTED_MISSES))
    if options.chart:
        from estimator import chart

        chart.draw(points, card, options.chart)
    return int(any(miss.rule == sweep.CLIFF for miss in misses))


def calibrate_command(arguments: Sequence[str]) -> int:
    about = "Fits the constants on half of other projects' published speeds, and reports the error on the other half."
    parser = parser_for("estimate calibrate", about, plans=False)
    parser.add_argument("--store", action="store_true", help="also write the constants to tools/estimator/fit.json")
    options = parser.parse_args(arguments)
    result = calibration.calibrate()
    print(json.dumps(result, indent=1) if options.json else calibration.text_of(result))
    if options.store:
        Fit(**result["fit"]).store()
    return 0


def main(arguments: Sequence[str]) -> int:
    commands = {"sweep": sweep_command, "calibrate": calibrate_command}
    try:
        if arguments and arguments[0] in commands:
            return commands[arguments[0]](arguments[1:])
        return estimate_command(arguments)
    except EstimateError as error:
        print(f"estimate: {error}", file=sys.stderr)
        return 2
