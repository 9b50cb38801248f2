"""Every memory, ours and the docs', under every method that takes one."""

import pytest
import torch
from torch.testing import assert_close

import documented
import lightmeta
import toys
from lightmeta import ConfigError, nn
from lightmeta.nn.memory.base import RESERVED
from support import SaveAt, fit, make, returns_after, same_weights, small_data, trainer

MEMORIES = [nn.GRUMemory(size=6), nn.TransformerMemory(size=4), nn.MeanMemory(size=5), nn.NoMemory()]
MEMORIES += [documented.Traces(size=6), nn.FilterMemory(size=4, window=3), nn.MaxMemory(size=5)]
each_memory = pytest.mark.parametrize("memory", MEMORIES, ids=lambda memory: type(memory).__name__)


@each_memory
def test_stepping_equals_forward_also_beyond_the_training_length(memory):
    memory, inputs = memory.built(3, 5), torch.randn(2, 12, 3)
    for weight in memory.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.3)
    state, whole = memory.initial_state(2, inputs.device), memory.summaries(inputs)
    assert whole.shape == (2, 13, memory.size)
    for time in range(12):
        assert_close(state["summary"], whole[:, time])
        state = memory.step(state, inputs[:, time])
    assert_close(state["summary"], whole[:, -1])


def test_a_filter_can_be_an_exact_delay():
    memory = nn.FilterMemory(size=1, window=4).built(1, 100)
    memory.embedding, memory.filters.data = torch.nn.Identity(), torch.tensor([[0.0, 0, 0, 2]])
    assert_close(memory(torch.arange(1.0, 8).view(1, -1, 1)).flatten(), torch.tensor([0.0, 0, 0, 2, 4, 6, 8]))


def test_the_running_maximum_is_blind_to_repeats_and_resumes():
    memory = nn.MaxMemory(size=2).built(2, 3)
    memory.embedding, steps = torch.nn.ReLU(), torch.tensor([[[1.0, -1], [0, 3], [1, -1], [2, 1]]])
    assert memory.summaries(steps)[0].tolist() == [[0, 0], [1, 0], [1, 3], [1, 3], [2, 3]]
    assert memory(steps[:, 2:], torch.tensor([[0.0, 3]]))[0].tolist() == [[1, 3], [2, 3]]


def test_the_running_mean():
    memory = nn.MeanMemory(size=1).built(1, 3)
    memory.embedding, memory.gain = torch.nn.Identity(), torch.ones(())
    memory.prior.data.fill_(4)
    memory.log_weight.data.fill_(torch.tensor(2).log())
    assert_close(memory.summaries(torch.tensor([[[2.0], [10.0]]])).flatten(), torch.tensor([2.0, 2, 4]))
    # Past the three steps of a trial, their sum loses a third in each step: 3, 6, 12, then 17 and 34/3.
    longer, sums = torch.tensor([3.0, 3, 6, 9, 0]).view(1, 5, 1), torch.tensor([3, 6, 12, 17, 34 / 3])
    expected = (4 + sums) / torch.tensor([3, 4, 5, 5, 5])
    assert_close(memory(longer).flatten(), expected)
    assert_close(nn.Memory.forward(memory, longer).flatten(), expected)


def test_a_mean_that_runs_on_stays_where_a_trial_would_have_left_it():
    memory, steady = nn.MeanMemory(size=4).built(2, 8), torch.ones(1, 100, 2)
    memory.prior.data.normal_()
    memory.log_weight.data.fill_(4)
    for summaries in (memory(steady), nn.Memory.forward(memory, steady)):
        assert_close(summaries[0, -1], summaries[0, 7])


@pytest.mark.parametrize(
    ("case", "memory"),
    [
        pytest.param(
            case, memory, marks=[pytest.mark.slow] * (row != column), id=f"{case}-{type(memory).__name__}"
        )
        for row, case in enumerate(["metacure", "varibad", "pearl", "recurrent-sac", "rl2", "predictive-sac"])
        for column, memory in enumerate(MEMORIES)
    ],
)
def test_any_memory_trains_resumes_and_loads_under_any_method(case, memory):
    settings = {"vae": nn.BeliefVAE(encoder=memory)} if case == "varibad" else {"encoder": memory}
    model, data = make(case, **settings)
    fit(model, data, 150, callbacks=[SaveAt(3)])
    resumed, data = make(case, seed=1, **settings)
    trainer(150, limit_val_batches=0).fit(resumed, data, ckpt_path="middle.ckpt")
    assert model.updates > 3 and same_weights(model, resumed)
    loaded = lightmeta.Method.load_from_checkpoint("middle.ckpt")
    assert any(type(module) is type(memory) for module in loaded.modules())


@pytest.mark.parametrize(
    ("memory", "least", "most"),
    [(documented.Traces(size=16), 3.5, 4), (nn.MeanMemory(size=16), 3.5, 4), (nn.NoMemory(), 0, 2.6)],
    ids=["own", "mean", "control"],
)
def test_rl2_adapts_with_a_memory_and_not_without(memory, least, most):
    settings = {"hidden_sizes": [32], "learning_rate": 5e-3, "batch_size": 256, "discount": 0.8}
    _, returns = returns_after(
        lightmeta.RL2, "toys:TwoArms", 16_000, {"num_envs": 64}, encoder=memory, **settings
    )
    assert least <= returns[1] <= most


def test_a_state_cannot_take_a_name_that_agents_use():
    class Timed(nn.NoMemory):
        def initial_state(self, batch_size, device):
            return super().initial_state(batch_size, device) | {"clock": torch.zeros(batch_size)}

    with pytest.raises(ConfigError, match="entry clock"):
        Timed().built(1, 5)


class Hasty(nn.MeanMemory):
    def step(self, state, input):
        return super().step(super().step(state, input), input)


class Forgetful(nn.GRUEncoder):
    def remember(self, memory, evidence):
        return super().remember({"summary": 0.9 * memory["summary"]}, evidence)


class Miscounting(nn.ProductEncoder):
    def remember(self, memory, transition):
        return super().remember(super().remember(memory, transition), transition)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("RL2", {"encoder": Forgetful()}),
        ("VariBAD", {"vae": nn.BeliefVAE(encoder=Forgetful())}),
        ("PEARL", {"encoder": Miscounting()}),
        ("RecurrentSAC", {"encoder": Hasty()}),
    ],
)
def test_a_memory_whose_steps_disagree_with_its_forward_is_refused(name, settings):
    with pytest.raises(ConfigError, match=r"(remember|step) disagrees with its forward"):
        getattr(lightmeta, name)(small_data("toys:TwoSides").spec, **settings)


@pytest.mark.parametrize(("steps", "window"), [(1, 4), (7, 3), (9, 9), (40, 33)])
def test_the_filters_gradients_are_those_of_stepping(steps, window):
    memory, inputs = nn.FilterMemory(size=3, window=window).built(2, 64), torch.randn(2, steps, 2)
    weights, sources = torch.randn(2, steps, 3), [inputs.requires_grad_(), *memory.parameters()]
    whole, stepped = (
        torch.autograd.grad((summaries * weights).sum(), sources)
        for summaries in (memory(inputs), nn.Memory.forward(memory, inputs))
    )
    assert_close(whole, stepped, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        (lightmeta.PredictiveSAC, {"window_steps": 4, "encoder": nn.GRUEncoder()}),
        (lightmeta.PEARL, {"redraw_steps": 2}),
        (lightmeta.MetaCURE, {}),
        (lightmeta.RL2, {}),
    ],
)
def test_every_name_that_an_agent_adds_to_a_memory_is_reserved(method, settings):
    spec = small_data(toys.Body, vary={"gain": {"uniform": [1, 3]}}).spec
    state = method(spec, **{"encoder": nn.NoMemory(), **settings}).agent().initial_state(1, "cpu")
    added = {name for name in state if not name.endswith("summary")}
    assert added and added <= RESERVED
