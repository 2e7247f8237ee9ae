"""The one allocator of precision. The repair, the `spare` setting and `jg.tune` all hand out bits with it.

An upgrade gives some quantizer more precision. It removes that quantizer's error, at a price in time or bytes. Errors
of independent quantizers add up, so taking upgrades by error removed per price is near the best at every total price.
That gives one order. A budget takes as much of it as fits, and a limit on the error as little as meets it.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

# With more upgrades than this, several are taken between two pricings, which keeps the time quadratic.
MOST_PRICINGS = 256


def best_first(errors: np.ndarray, price: Callable[[np.ndarray], np.ndarray], taken: Iterable[int] = ()) -> list[int]:
    """The upgrades that are not taken yet, in the order in which to take them.

    Args:
        errors: The error that each upgrade removes from each output, as [upgrade, output]. An output counts less once
            the error that it has left is under 1.
        price: What each upgrade would add to the price of those in a mask. It is infinite for one that must wait.
    """
    is_taken = np.zeros(len(errors), bool)
    is_taken[list(taken)] = True
    order: list[int] = []
    while not is_taken.all():
        left = errors[~is_taken].sum(0)
        gains = errors @ np.minimum(left, 1)
        prices = price(is_taken)
        # An upgrade that is free, or even saves time, comes before all others.
        worth = np.where(np.isinf(prices), -1, gains / np.maximum(prices, 1e-9))
        waiting = np.flatnonzero(~is_taken)
        best = waiting[np.argsort(-worth[waiting], kind="stable")[: len(errors) // MOST_PRICINGS + 1]]
        best = best[: max(np.count_nonzero(worth[best] >= 0), 1)]
        is_taken[best] = True
        order += best.tolist()
    return order


def within_budget(order: Sequence[int], price: Callable[[np.ndarray], np.ndarray], budget: float) -> list[int]:
    """The upgrades of an order that fit a budget. One that does not fit is passed over for cheaper ones."""
    is_taken = np.zeros(len(order), bool)
    for upgrade in order:
        if (cost := price(is_taken)[upgrade]) <= budget:
            budget -= cost
            is_taken[upgrade] = True
    return [upgrade for upgrade in order if is_taken[upgrade]]


def shortest_start(length: int, is_enough: Callable[[int], bool], guess: int, trials: int) -> int:
    """How many upgrades from the start of an order are enough, given that all `length` are and that none are not.

    It tries the guess, steps away from it in doubling strides, and then bisects. After so many trials it settles for
    any count that it has found to be enough.
    """
    too_few, enough = 0, length
    count, stride = guess, max(guess // 8, 1)
    while enough - too_few > 1 and (trials > 0 or enough == length):
        if not too_few < count < enough:
            count = (too_few + enough) // 2
        if is_enough(count):
            enough, count = count, count - stride
        else:
            too_few, count = count, count + stride
        stride *= 2
        trials -= 1
    return enough
