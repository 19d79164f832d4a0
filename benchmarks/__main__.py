import argparse
import importlib
import logging
import os
import subprocess
import sys

import uvloop

from benchmarks.harness import Report

NAMES = (
    "baseline",
    "tools",
    "sdk",
    "mixed",
    "startup",
    "interfaces",
    "peers",
    "coordination",
    "work",
    "memory",
    "service",
    "hook",
    "downstream",
    "observability",
    "custody",
    "search",
    "archive",
    "limits",
    "tokens",
    "commands",
)

parser = argparse.ArgumentParser(
    prog="python -m benchmarks", description="Run it on an otherwise idle machine."
)
parser.add_argument("names", nargs="*", metavar="name", help=f"of {', '.join(NAMES)}; by default all")
parser.add_argument("--quick", action="store_true", help="small inputs, only to check that they run")
args = parser.parse_args()

if len(args.names) != 1:
    # A process each, so that none inherits the heap of the one before.
    for name in args.names or NAMES:
        subprocess.run([sys.executable, "-m", "benchmarks", name, *["--quick"] * args.quick], check=True)
else:
    logging.getLogger("acmi_bus").setLevel(logging.ERROR)  # most of these servers have no AOF, on purpose
    # As in the processes that it starts. A larger model, if installed, would take both cores to embed.
    os.environ["ACMI_EMBEDDING_MODEL"] = "static"
    module = importlib.import_module(f"benchmarks.{args.names[0]}")
    title = (module.__doc__ or "").splitlines()[0].rstrip(".")
    print(f"\n### {title}\n\n| Measure | Result | Target | |\n|---|---|---|---|")
    uvloop.run(module.run(Report(args.quick)))
