"""argparse types for numbers with a range."""

import argparse
import math
from collections.abc import Callable


def count_up_to(high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and 1 <= int(text) <= high):
            raise argparse.ArgumentTypeError(f"expected a whole number from 1 to {high}, not {text!r}")
        return int(text)

    return parse


def number_between(low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not low <= number <= high:
            raise argparse.ArgumentTypeError(f"expected a number from {low:g} to {high:g}, not {text!r}")
        return number

    return parse
