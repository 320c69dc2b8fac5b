"""distopt beside DDP, torch's ZeroRedundancyOptimizer, FSDP2 and DeepSpeed, on Linux.

    python -m tests.benchmarks                          # everything
    python -m tests.benchmarks host --systems stage2    # one figure
    torchrun --nproc-per-node 8 -m tests.benchmarks --rows 32

Every run adds its figures to one JSON file, and makes the tables and the plot from all of them.
"""

import argparse
import os
import sys
from pathlib import Path

import distopt
from tests.benchmarks import job, link, malloc, report, results
from tests.benchmarks.parts import PARTS, SETTINGS, TRAFFIC_RANKS
from tests.benchmarks.systems import SYSTEMS, is_installed

NO_PART = "report"
OVER_LINK = [name for name, setting in SETTINGS.items() if setting.over_link]


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse(arguments):
    parser = argparse.ArgumentParser(
        prog="python -m tests.benchmarks",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, part_names = parser.add_argument, ", ".join(PARTS)
    add("parts", nargs="*", help=f"{part_names}; or {NO_PART}, which measures nothing")
    add("--systems", nargs="+", choices=SYSTEMS, metavar="NAME", help=", ".join(SYSTEMS))
    add("--rounds", type=positive, help="timed steps of each system")
    add("--ranks", type=positive, help="2 by default; for traffic, 2, 4 and 8")
    add("--rows", type=positive, default=1, help="sequences of 128 tokens a rank")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto")
    add("--malloc", choices=malloc.SETTINGS, default="fast", help="of all systems, for step times")
    add("--tiny", action="store_true", help="only see that the scripts run")
    add("--results", type=Path, default=Path("build/bench/results.json"), metavar="FILE")
    add("--page", type=Path, metavar="FILE", help="put the tables and the plot into this page")
    add("--as-rank", choices=PARTS, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)

    for part in set(options.parts) - {*PARTS, NO_PART}:
        parser.error(f"there is no part {part!r}. Choose from {part_names}, {NO_PART}.")
    for name in options.systems or []:
        if not is_installed(name):
            parser.error(f"{name} needs DeepSpeed. `make bench` has an environment with it.")
    options.systems = options.systems or list(filter(is_installed, SYSTEMS))
    options.traffic_ranks = [options.ranks] if options.ranks else TRAFFIC_RANKS
    options.ranks = int(os.environ.get("WORLD_SIZE") or options.ranks or 2)
    if options.ranks < 2:
        parser.error("the benchmark needs two ranks or more.")
    return options


def measure(part, options):
    """On every rank of a job."""
    distopt.init(device=options.device)
    for system, figures in PARTS[part](options):
        if distopt.rank() == 0:
            results.add(options.results, part, system, figures)
            print(f"{part}: {system} is done", file=sys.stderr, flush=True)


def in_own_jobs(options, arguments):
    parts = [part for part in options.parts or PARTS if part != NO_PART]
    if set(parts) & set(OVER_LINK):
        problem = link.obstacle() if options.ranks == 2 else "The slow link joins two ranks."
        if problem and options.parts:
            sys.exit(problem)
        if problem:
            print(f"Leaving out {' and '.join(OVER_LINK)}. {problem}", file=sys.stderr)
            parts = [part for part in parts if part not in OVER_LINK]
    if parts:
        results.begin(options)
    for part in parts:
        command = [sys.executable, "-m", __package__, *arguments, "--as-rank", part]
        if part in OVER_LINK:
            link.run(command)
        elif part == "traffic":
            # It needs no process for each system, and launch starts eight ranks much sooner.
            for ranks in options.traffic_ranks:
                distopt.launch(measure, part, options, world_size=ranks, device=options.device)
        else:
            job.run(command, job.on_this_host(options.ranks))


def in_this_job(options):
    """Under torchrun, whose ranks are joined by whatever network they have."""
    if set(options.parts) & {*OVER_LINK, NO_PART}:
        sys.exit(f"Run {', '.join(OVER_LINK)} and {NO_PART} with plain python, not under torchrun.")
    distopt.init(device=options.device)
    if distopt.rank() == 0:
        results.begin(options)
    for part in options.parts or [part for part in PARTS if part not in OVER_LINK]:
        measure(part, options)


def main(arguments):
    options = parse(arguments)
    if options.as_rank:
        measure(options.as_rank, options)
        return
    if "WORLD_SIZE" in os.environ:
        in_this_job(options)
    else:
        in_own_jobs(options, arguments)
    if distopt.rank() == 0:
        report.publish(options.results, options.page)


if __name__ == "__main__":
    main(sys.argv[1:])
