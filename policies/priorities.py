"""The priorities that `--policy` names. The pacer withholds the ads whose priority is lowest."""

# Lazy, because the command line reads `PRIORITIES` and must start without NumPy.
lazy from policies.contract import FloatArray, Priority, Wave


class Threshold:
    """Withhold first the ads least likely to be clicked."""

    reads_feedback = False

    def priority(self, wave: Wave) -> FloatArray:
        return wave.score


class Revenue:
    """Withhold first the ads with the lowest expected revenue."""

    reads_feedback = False

    def priority(self, wave: Wave) -> FloatArray:
        return wave.score * wave.value


class FewestIgnored:
    """Withhold first from the users with the most consecutively ignored ads. A click or a new session resets that."""

    def priority(self, wave: Wave) -> FloatArray:
        return -_fill_nan(wave.ignored_in_a_row)


class FewestShown:
    """Withhold first from the users who have been shown the most ads in this session."""

    def priority(self, wave: Wave) -> FloatArray:
        return -_fill_nan(wave.session_shown)


class Random:
    """Give all ads the same priority, so that the random tiebreak decides."""

    reads_feedback = False

    def priority(self, wave: Wave) -> FloatArray:
        return 0 * wave.score + 1


def _fill_nan(feature: FloatArray) -> FloatArray:
    """Replace NaN with 0 in place, so that an anonymous impression counts as a user's first."""
    feature[feature != feature] = 0
    return feature


PRIORITIES: dict[str, type[Priority]] = {
    "threshold": Threshold,
    "revenue": Revenue,
    "backoff": FewestIgnored,
    "frequency-cap": FewestShown,
    "random": Random,
}
