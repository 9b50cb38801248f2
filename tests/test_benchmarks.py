"""The measures that the benchmarks' figures rest on."""

import pytest
import torch

from lightmeta import RL2
from lightmeta.spec import Experience
from support import TESTS, small_data


@pytest.mark.parametrize("adapting", [0, 1, 2])
def test_a_settled_agent_remembers_only_the_episodes_that_it_adapts_in(adapting, monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parent / "benchmarks")
    from measures import Settled

    agent = RL2(small_data("PointRobot").spec).agent()
    settled, noise = Settled(agent, adapting), torch.zeros(3, 0)
    state, expected = settled.initial_state(3, "cpu"), agent.initial_state(3, "cpu")
    for episode in range(3):
        state = settled.start_episode(state, noise)
        for _ in range(2):
            step = Experience(torch.randn(3, 2), torch.randn(3, 2), torch.randn(3), torch.randn(3, 2))
            state = settled.observe(state, step)
            expected = agent.observe(expected, step) if episode < adapting else expected
            assert torch.equal(state["summary"], expected["summary"])
