import argparse
import json

from vllm_cc.host.cc import detect_cc

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    cc = detect_cc()
    if args.json:
        report = {"mode": cc.mode, "serialized": cc.serialized, "reason": cc.reason}
        print(json.dumps({"format_version": FORMAT_VERSION, "cc": report}, indent=2))
    else:
        print(f"Confidential computing: {cc.mode} ({cc.reason})")
        print("--cc-aware", "applies its plan here." if cc.serialized else "changes nothing here.")
    return 0
