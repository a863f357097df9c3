"""`prefect-training plot`: plots existing results, without Prefect."""

import argparse
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def main(argv: list[str]) -> None:
    options = _parser().parse_args(argv)
    with _loading():
        # After parsing, so that --help and mistakes answer at once.
        from prefect_training.benchmarks.reading import listed, load

        reading = {
            name: getattr(options, name) for name in ("batch_size", "breakdown", "node_names", "strict")
        }
        table = load(options.paths, **reading)
        baseline = load(options.baseline, **reading) if options.baseline else None
        # After reading, so that a file is refused without the wait for the plotting libraries.
        from prefect_training.benchmarks.summary import write_report
        from prefect_training.benchmarks.verdict import judge
    if problems := table.attrs["problems"] + ([] if baseline is None else baseline.attrs["problems"]):
        print(listed([f"Warning: {problem}" for problem in problems]), file=sys.stderr)
    verdict = judge(table, baseline, threshold=options.threshold, baseline_name=str(options.baseline))
    style = {"title": options.title, "image_format": options.format, "colormap": options.colormap}
    plots = write_report(table, options.output, verdict, **style)
    print(f"Read {table['value'].count()} values from {table['file'].nunique()} file(s).")
    print(*table.attrs["notes"], *verdict.conclusions(), sep="\n")
    print(f"Wrote {len(plots.images)} plot(s) and {plots.page}")
    if options.fail_on_regression:
        verdict.raise_on_regression()


@contextmanager
def _loading() -> Iterator[None]:
    """What is loaded lives as long as the command, and searching it for garbage is slow."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "prefect-training plot", description="Plot benchmark results and name the slow nodes and links."
    )
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help="result files, or folders of them")
    add("-o", "--output", type=Path, default=Path("plots"), metavar="DIR", help="default: plots")
    add("--baseline", type=Path, metavar="PATH", help="earlier results, or an earlier output folder")
    add("--threshold", type=float, default=0.1, help="how much worse counts; default: 0.1, for 10%%")
    add("--fail-on-regression", action="store_true", help="exit with status 1 if a value regressed")
    add("--strict", action="store_true", help="stop if a file or a value cannot be used")
    add("--format", choices=["png", "svg"], type=str.lower, default="png")
    add("--title", default="", help="of the report, and of the heatmap if there is only one")
    add("--colormap", default="Greens", help="a matplotlib colour map; default: Greens")
    add("--batch-size", type=int, default=8, help="elements per iteration in the copy format; default: 8")
    add("--breakdown", action="store_true", help="also plot the copy format's submission and completion")
    add(
        "--node-names",
        type=lambda text: text.replace(",", " ").split(),
        default=[],
        metavar="A,B,...",
        help="the names of nodes 0, 1, ...",
    )
    return parser
