"""Two models of your own. Try: adreplay replay --log examples/ads.csv.gz --model examples/own_model.py:ClickRates"""

import numpy as np


def river_lr():
    """Any river classifier works without an adapter."""
    from river import linear_model, optim

    return linear_model.LogisticRegression(optim.AdaGrad(0.05), intercept_lr=0.001, intercept_init=-2)


class ClickRates:
    """A batch model: each ad's past click rate, smoothed towards that of all ads."""

    def __init__(self):
        self.counts = np.zeros((2**16, 2))  # shown and clicked, by ad
        self.totals = np.array([2.0, 1.0])

    def get_ad_slots(self, rows):
        column = next(index for index, name in enumerate(rows.categories) if name in ("ad", "ad_id"))
        return rows.ids[:, column] % len(self.counts)

    def predict(self, rows):
        shown, clicks = self.counts[self.get_ad_slots(rows)].T
        return (clicks + 20 * self.totals[1] / self.totals[0]) / (shown + 20)

    def learn(self, rows, clicked):
        increments = np.column_stack([np.ones(len(clicked)), clicked])
        np.add.at(self.counts, self.get_ad_slots(rows), increments)
        self.totals += increments.sum(axis=0)
