import pytest

from simulator.models.lr import LogisticRegression


@pytest.fixture
def training_examples(monkeypatch):
    """Every (ad, label) on which an LR is trained online, in order."""
    recorded, learn = [], LogisticRegression.learn

    def record_and_learn(model, examples):
        recorded.extend(zip(examples.features.ids[examples.rows, 1].tolist(), examples.labels.tolist(), strict=True))
        return learn(model, examples)

    monkeypatch.setattr(LogisticRegression, "learn", record_and_learn)
    return recorded
