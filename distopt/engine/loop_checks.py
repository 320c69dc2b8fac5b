"""Refuses the habits of a plain loop that would silently give wrong gradients in an engine's."""

from distopt.engine.optimizer import EngineOptimizer

# Fewer can be meant: a script may drop an accumulation that has met a bad batch.
_CLEARS_TO_RAISE = 3


class LoopChecks:
    """Follows the engine's calls, and looks at the gradients in between.

    A ``zero_grad()`` in every micro-batch looks like a script that drops a bad accumulation. But a
    habit shows in the very first accumulation, and again in each later one.

    Args:
        has_factor: Whether ``engine.backward`` multiplies the loss by anything but its scale.
    """

    def __init__(self, optimizer: EngineOptimizer, *, has_factor: bool) -> None:
        self._optimizer, self._has_factor = optimizer, has_factor
        # None once this micro-batch has had the engine's backward.
        self._backwards_before: int | None = 0
        self._is_holding = False
        # For each micro-batch of this accumulation, whether gradients were discarded in it.
        self._cleared = [False]
        self._has_updated = self._has_accumulated = False
        # Of the latest accumulations, as long as each had a clear in every micro-batch.
        self._clears_in_a_row = 0

    def check_backward(self) -> None:
        self._look_for_a_clear()
        self._backwards_before = None

    def note_backward(self) -> None:
        self._is_holding = self._optimizer._holds_gradients()

    def check_step(self, *, is_boundary: bool) -> None:
        before, self._backwards_before = self._backwards_before, self._optimizer._backwards
        if self._has_factor and before not in (None, self._backwards_before):
            raise RuntimeError(
                "These gradients don't come from engine.backward(loss), so they lack the config's "
                "gradient_accumulation_steps or gradient_allreduce_op. Call that in place of "
                "loss.backward()."
            )
        self._look_for_a_clear()
        if not is_boundary:
            self._cleared.append(False)
            return
        if self._is_a_habit():
            raise RuntimeError(
                "The gradients are cleared in every micro-batch, so the update would have at most "
                "the last one's. Remove zero_grad() from the loop, since engine.step() clears "
                "them, and call initialize() again. To leave out a bad batch, call engine.step() "
                "without its backward."
            )
        self._has_updated = True
        self._has_accumulated |= len(self._cleared) > 1
        self._cleared, self._is_holding = [False], False

    def _look_for_a_clear(self) -> None:
        if self._is_holding and not self._optimizer._holds_gradients():
            self._cleared[-1], self._is_holding = True, False

    def _is_a_habit(self) -> bool:
        # Before its backward, the first micro-batch has nothing to lose.
        first, *others = self._cleared
        if not others:
            return first and not self._is_holding and not self._has_updated
        before = self._clears_in_a_row
        self._clears_in_a_row = before + len(others) if all(others) else 0
        is_repeated = before > 0 and self._clears_in_a_row >= _CLEARS_TO_RAISE
        return all(others) and (is_repeated or not self._has_accumulated)
