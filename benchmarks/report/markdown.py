"""Markdown's table."""

from collections.abc import Iterable, Sequence


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
        for cells in (header, ["---"] * len(header), *lines)
    )


def filled(
    header: Sequence[str], lines: Sequence[Sequence[str]]
) -> tuple[list[str], list[list[str]]]:
    """Leave out the columns that hold nothing but dashes."""
    kept = [i for i in range(len(header)) if {line[i] for line in lines} != {"-"}]

    return [header[i] for i in kept], [[line[i] for i in kept] for line in lines]
