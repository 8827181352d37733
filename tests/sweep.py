"""Dividing the sweep into shares, of which CI runs one for each commit."""

import random


def share(text):
    turn, count = map(int, text.split("/"))
    if count < 1:
        raise ValueError(text)
    return turn, count


def chosen(names, turn, count):
    """Any `count` turns in a row take each name once. The shuffle spreads a file's long tests over the shares."""
    order = sorted(names)
    random.Random(0).shuffle(order)
    return set(order[turn % count :: count])
