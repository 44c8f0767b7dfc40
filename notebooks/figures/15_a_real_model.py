"""Chapter 15's diagrams."""

import math

from matplotlib.axes import Axes
from matplotlib.patches import Arc, Circle
from sketch import BLUE, GREEN, GREY, ORANGE, arrow, box, pale, sheet, text


def rope() -> Axes:
    """One pair of a query and of a key, as arrows in a circle. With a frequency of 0.5 radians per
    position, a key at 0 and a query at 2 are 1 radian apart. So are a key at 3 and a query at 5."""
    ax = sheet(27)
    for x, key in [(20, 0), (60, 3)]:
        ax.add_patch(Circle((x, 14), 9, fill=False, edgecolor=GREY, linewidth=0.8))
        for name, position, colour in [("key", key, ORANGE), ("query", key + 2, BLUE)]:
            right, up = math.cos(0.5 * position), math.sin(0.5 * position)
            arrow(ax, (x, 14), (x + 9 * right, 14 - 9 * up), colour, lw=2)
            words = f"{name} at {position}"
            text(ax, x + 10.3 * right, 14 - 10.3 * up, words, ha="left" if right > 0 else "right")
        start, end = (-math.degrees(0.5 * position) for position in (key + 2, key))
        ax.add_patch(Arc((x, 14), 7, 7, theta1=start, theta2=end, color=GREY))
        text(ax, x, 17, "1 radian apart", fontsize=9)
    words = "One pair, which turns by 0.5 radians per position. Both start out pointing right."
    text(ax, 40, 25.3, words, color=GREY)
    return ax


def gqa() -> Axes:
    """The fifteen heads that the qkv matmul produces: nine of queries, three of keys and three of
    values. Query heads 3 to 5 use key head 1 and value head 1. RoPE covers the queries and keys,
    and the cache holds the keys and values."""
    ax = sheet(19)
    heads = [("q", n, n // 3, BLUE) for n in range(9)]
    heads += [(name, n, n, hue) for name, hue in [("k", ORANGE), ("v", GREEN)] for n in range(3)]
    for i, (name, n, group, colour) in enumerate(heads):
        box(ax, (2.5 + 5 * i, 6), (5, 5), f"{name}{n}", pale(colour, 0.65 if group == 1 else 0.15))
    for first, last, y, words in [
        (0, 12, 4.5, "rotated by RoPE"),
        (9, 15, 12.5, "kept in the cache"),
    ]:
        arrow(
            ax, (2.5 + 5 * first, y), (2.5 + 5 * last, y), GREY, arrowstyle="|-|", mutation_scale=4
        )
        text(ax, 2.5 + 2.5 * (first + last), y + (1.7 if first else -1.7), words)
    text(
        ax, 2.5, 15.5, "The dark heads are one group. A box is 64 elements.", color=GREY, ha="left"
    )
    return ax


def int4() -> Axes:
    """A 32-bit word holds eight 4-bit weights: 7, 5, 3 and 1 in its high half, and 6, 4, 2 and 0 in
    its low half. Shifting by 4 bits and masking leaves weights 3 and 2. An OR with 0x43004300 makes
    them two bfloat16 numbers."""
    ax = sheet(24)
    rows = {
        "word": "w7 w5 w3 w1 w6 w4 w2 w0",
        ">> 4 & 0x000F000F": "0 0 0 w3 0 0 0 w2",
        "| 0x43004300": "4 3 0 w3 4 3 0 w2",
    }
    for row, (name, nibbles) in enumerate(rows.items()):
        text(ax, 22, 5.8 + 4.6 * row, name, ha="right", family="monospace")
        for n, nibble in enumerate(nibbles.split()):
            fill = pale(BLUE, 0.6 if nibble in ("w2", "w3") else 0.15 if nibble[0] == "w" else 0)
            box(ax, (24 + 6.5 * n + n // 4, 4 + 4.6 * row), (6.5, 3.6), nibble, fill)
    for x, half, weight in [(37, "high", 3), (64, "low", 2)]:
        text(ax, x, 2.3, f"the {half} 16 bits", color=GREY)
        text(ax, x, 19, f"the bfloat16 128 + w{weight}")
    text(ax, 50, 22.3, "A box is 4 bits, or one hexadecimal digit.", color=GREY)
    return ax


def groups() -> Axes:
    """One group's weights, A, times the transpose of B, whose eight columns hold x for groups 0
    to 7. The weights are those of group 2, so only column 2 of the result is kept."""
    ax = sheet(25)
    box(ax, (3, 5), (16, 14), "the weights\nof group 2", pale(BLUE, 0.6))
    for x, name in [(11, "A"), (38, "B.T: a piece of x for each group"), (67, "the result")]:
        text(ax, x, 3, name)
    text(ax, 22.5, 12, "@")
    text(ax, 52.5, 12, "=")
    for group in range(8):
        shade = 0.6 if group == 2 else 0.1
        box(ax, (26 + 3 * group, 5), (3, 14), str(group), pale(ORANGE, shade))
        box(ax, (55 + 3 * group, 5), (3, 14), str(group), pale(GREEN, shade))
    text(ax, 40, 22.3, "The other columns pair these weights with the wrong part of x.", color=GREY)
    return ax
