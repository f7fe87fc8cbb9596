"""The serving path: id encoding, feedback features, scoring, the policy and the pacer."""
