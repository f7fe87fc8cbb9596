import pytest

from replay.metrics.schema import Estimate
from replay.results.decision import Harm, classify_harm
from replay.results.run import FaultCost
from tests.report.results import OUTAGE, run_replay

SIGNIFICANT = Estimate(value=0.03, low=0.01, high=0.05)
NOT_SIGNIFICANT = Estimate(value=0.01, low=-0.02, high=0.04)


@pytest.mark.parametrize(
    ("clicks_lost", "added_log_loss", "detected", "seconds_to_recover", "expected"),
    [
        (SIGNIFICANT, NOT_SIGNIFICANT, 0, 60, Harm.UNDETECTED),
        (None, SIGNIFICANT, 0, 60, Harm.UNDETECTED),
        (None, SIGNIFICANT, 1, None, Harm.DETECTED),
        (None, NOT_SIGNIFICANT, 1, None, Harm.UNRECOVERED),
        (SIGNIFICANT.scale(-1), NOT_SIGNIFICANT, 0, 60, Harm.NOT_SIGNIFICANT),
        (None, None, 1, 60, None),
    ],
)
def test_harm_follows_from_cost_detection_and_recovery(
    clicks_lost, added_log_loss, detected, seconds_to_recover, expected
):
    result = run_replay(fault=OUTAGE)
    cost = FaultCost(clicks_lost=clicks_lost, added_log_loss=added_log_loss, ads_lost=0, too_few_clicks=False)
    update = {"cost": cost, "detected": detected, "seconds_to_recover": seconds_to_recover}
    harm, _ = classify_harm(result, [result.incidents[-1].model_copy(update=update)])
    assert harm is expected
