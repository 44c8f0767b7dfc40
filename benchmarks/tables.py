"""How the benchmarks print: Markdown, ready for docs/performance.md."""

from collections.abc import Iterable, Sequence

from d2l_parallel.devices import this_machine


def print_table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in [heading, ["---"] * len(heading), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
    print("\n{device}, {cpu}, torch {torch}.\n".format(**this_machine()))
