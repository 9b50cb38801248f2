"""A user's subclass that a release stored."""

import lightmeta


class Narrow(lightmeta.PredictiveSAC):
    """It passes no settings on, fixes some, and has one of its own with the name of one that moved."""

    def __init__(self, spec, recency=None):
        super().__init__(spec, hidden_sizes=[8], warmup_steps=30, replay_capacity=200, batch_size=24)
        self.own = recency
