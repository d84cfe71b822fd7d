"""Print jaxecon's speed against each peer, worst ratio first. Words on the command line pick cases by name."""

import json
import os
import subprocess
import sys
import tempfile

from bench import afterwards, large, models, resampling, scripts, studies  # noqa: F401  (they register their cases)
from bench.harness import CASES, measure


def seconds(value):
    return f"{value:.2f} s" if value >= 1 else f"{value * 1e3:.3g} ms" if value >= 1e-3 else f"{value * 1e6:.3g} µs"


def times(value):
    return f"{value:.1f}x" if value >= 0.1 else f"{value:.2f}x"


def ratio(result):
    return min(result["peers"].values(), default=float("inf")) / result["warm"]


def row(result):
    peers = ", ".join(
        f"{name} {times(time / result['warm'])}" for name, time in sorted(result["peers"].items(), key=lambda p: p[1])
    )
    target = f"{result['floor']:g}x" + (f", {result['goal']:g}x" if result["goal"] else "")
    notes = result["notes"] + ["UNDER THE FLOOR"] * (ratio(result) < result["floor"])
    cells = [
        result["name"],
        f"{result['first']:.1f} s",
        seconds(result["warm"]),
        result["memory"],
        "; ".join([peers, *notes]),
        target,
    ]
    return f"| {' | '.join(cells)} |"


def main(words):
    if words[:1] == ["--one"]:
        print("\n" + json.dumps(measure(words[1])))
        return
    results = []
    for name in CASES:
        if not words or any(word.lower() in name.lower() for word in words):
            # A process and an empty store for each case keep first calls and memory honest.
            with tempfile.TemporaryDirectory() as folder:
                command, environment = [sys.executable, "-m", "bench", "--one", name], {"JAXECON_CACHE_DIR": folder}
                done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
            if done.returncode:
                print(f"{name} FAILED\n{done.stderr[-1500:]}", file=sys.stderr)
                continue
            results.append(json.loads(done.stdout.splitlines()[-1]))
            print(row(results[-1]), file=sys.stderr)
    print("| Workload | First call | Warm | Peak memory | Peer's time over ours | Floor, goal |\n" + "|---" * 6 + "|")
    print("\n".join(map(row, sorted(results, key=ratio))))


main(sys.argv[1:])
