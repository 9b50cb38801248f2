"""What makes runs fast, tested by counting. The timings themselves are in benchmarks/."""

import json
import pkgutil
import time
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import lightmeta
from documented import DOCS
from lightmeta.catalog import FAMILIES
from lightmeta.cli import main
from lightmeta.envs.batched import BatchedFamily
from lightmeta.training.run_state import stores_of
from lightmeta.training.stopwatch import Stopwatch
from lightmeta.training.updater import Updater
from support import CASES, TINY, fit, make, result, small_data

BATCHED = [
    name
    for name, entry in FAMILIES.items()
    if not entry.extra and issubclass(pkgutil.resolve_name(f"{entry.module}:{name}"), BatchedFamily)
]


class Traffic(TorchDispatchMode):
    """Counts what would make a GPU and its host wait for each other."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if name in ("item", "is_nonzero", "_local_scalar_dense", "lift_fresh", "nonzero", "masked_select"):
            self.counts[name] += 1
        return operator(*args, **kwargs or {})


def traffic(monkeypatch, method, env, episode_steps):
    data = small_data(env, episode_steps=episode_steps, test_tasks=[small_data(env).family.example_task()])
    agent, watch = getattr(lightmeta, method)(data.spec, normalize_observations=True).agent(), Traffic()
    data.evaluation_trials(agent)
    with monkeypatch.context() as patch, watch:
        for name in ("numpy", "tolist", "cpu"):
            original = getattr(torch.Tensor, name)
            patch.setattr(
                torch.Tensor, name, lambda x, name=name, f=original: watch.counts.update([name]) or f(x)
            )
        data.evaluation_trials(agent)
    return watch.counts


@pytest.mark.parametrize(
    ("method", "env"),
    [
        *(("SAC", env) for env in BATCHED),
        *((method, "PointRobot") for method in ("PEARL", "VariBAD", "RL2", "Dreamer")),
    ],
)
def test_a_step_of_a_torch_family_stays_on_the_device(method, env, monkeypatch):
    assert traffic(monkeypatch, method, env, 3) == traffic(monkeypatch, method, env, 9)


@pytest.mark.parametrize("env", ["Pendulum-v1", "WaterHeater"])
def test_a_step_of_a_gymnasium_env_does_not(env, monkeypatch):
    short, long = (traffic(monkeypatch, "SAC", env, steps) for steps in (3, 9))
    assert long.total() > short.total()


def test_each_second_goes_to_the_innermost_phase(monkeypatch):
    clock = iter([10, 11, 13, 17, 25, 41])
    monkeypatch.setattr(time, "perf_counter", lambda: next(clock))
    watch = Stopwatch()
    with watch.timing("saving"):
        pass
    watch.start()
    with watch.timing("evaluating"), watch.timing("saving"):
        pass
    watch.stop()
    assert watch.read() == {"collecting": 0, "updating": 0, "evaluating": 2 + 8, "saving": 4, "other": 1 + 16}


@pytest.mark.parametrize(
    ("phase", "owner", "name"),
    [
        ("collecting", lightmeta.TaskDataModule, "_fresh_trials"),
        ("updating", lightmeta.PEARL, "take_in"),
        ("evaluating", lightmeta.PEARL, "held_out_losses"),
        ("saving", lightmeta.PEARL, "on_save_checkpoint"),
    ],
)
def test_the_result_says_where_the_time_went(phase, owner, name, monkeypatch):
    now, lost, original = time.perf_counter, [0], getattr(owner, name)

    def slow(*arguments):
        lost[0] += 10_000
        return original(*arguments)

    monkeypatch.setattr(time, "perf_counter", lambda: now() + lost[0])
    monkeypatch.setattr(owner, name, slow)
    Path("tiny.yaml").write_text(TINY)
    main(["fit", "--config=tiny.yaml", "--total_steps=60"])
    first = result()
    main(["fit", "--config=tiny.yaml", "--total_steps=130"])
    phases = result()["seconds_by_phase"]
    assert [name for name, seconds in phases.items() if seconds > 9_000] == [phase]
    assert phases[phase] > first["seconds_by_phase"][phase] > 9_000
    assert sum(phases.values()) == pytest.approx(result()["seconds"], abs=0.05)


def compiled_and_eager(case, **settings):
    torch.compiler.reset()
    models = []
    for compiles in (True, False):
        model, data = make(case, compile_losses=compiles, capture=None if compiles else False)
        fit(model, data, 100, **settings)
        models.append(model.state_dict())
    return models


@pytest.mark.parametrize(
    "case", [case if case == "sac" else pytest.param(case, marks=pytest.mark.slow) for case in CASES]
)
def test_every_loss_compiles_once(case, monkeypatch):
    """The graphs run eagerly here, so that this needs no C++ compiler."""
    calls, compiled_in, read, weights = Counter(), [], set(), {}
    graphs, most = [], []
    compile, run = torch.compile, Updater._run

    def counted(updater, name):
        if updater._method.compile_losses:
            # Stores grow with the longest trial, and other shapes are another update.
            stores = stores_of(updater._method).values()
            key = name, *(str(value) for store in stores for n, value in vars(store).items() if n[0] != "_")
            calls[key], calls["latest"] = calls[key] + 1, calls[key] + 1
            graphs[:] = [0] if calls[key] == 1 else graphs
            weights.update(updater._method.named_parameters())
        return run(updater, name)

    def backend(graph, inputs):
        compiled_in.append(calls["latest"])
        graphs[0] += 1
        most.append(graphs[0])
        function = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return lambda *given: read.update(map(id, given)) or function(*given)

    monkeypatch.setattr(Updater, "_run", counted)
    monkeypatch.setattr(
        torch, "compile", lambda update, **options: compile(update, backend=backend, **options)
    )
    assert_close(*compiled_and_eager(case), atol=1e-4, rtol=1e-4)
    # Each kind of update ran again with its last shapes, and compiled only in its first call with any.
    last = {key[0]: count for key, count in calls.items() if key != "latest"}
    assert set(compiled_in) == {1} and min(last.values()) > 1 and max(most) <= 16
    # No network was left to Python, but for the loop of a GRU over time.
    left = [name for name, weight in weights.items() if weight.requires_grad and id(weight) not in read]
    assert [name for name in left if not name.endswith("_l0")] == []


@pytest.mark.slow
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiled_kernels_learn_the_same(accelerator):
    with torch._inductor.config.patch(fallback_random=True):
        assert_close(*compiled_and_eager("pearl", accelerator=accelerator, devices=1), atol=1e-3, rtol=1e-3)


def test_the_speed_page_shows_the_recorded_results(monkeypatch):
    monkeypatch.syspath_prepend(DOCS.parent / "benchmarks")
    import speed

    results = json.loads(speed.RESULTS.read_text(encoding="utf-8"))
    assert speed.page(results) == speed.PAGE.read_text(encoding="utf-8")
    with_gpu = speed.page(
        results | {"cuda": results["cuda"] | results["cpu"] | {"papers": [{"Seconds": 1234.5}]}}
    )
    assert "| 1,234 |" in with_gpu and "no result on a GPU" not in with_gpu


@pytest.mark.parametrize("method", ["RL2", "MetaCURE"])
def test_trials_are_collected_on_a_device_that_cannot_be_read(method, monkeypatch):
    """Tensors on torch's meta device have no values, and do not mix with the host's."""
    data, generator = small_data("SemiCircle"), torch.Generator()
    agent = getattr(lightmeta, method)(data.spec).to("meta").agent()
    monkeypatch.setattr(torch, "Generator", lambda device: generator)
    monkeypatch.setattr("lightmeta.data.collection._require_finite", lambda *_: None)
    trials = data.evaluation_trials(agent, device="meta")
    assert trials.shape[1] == 8 and all(column.is_meta for column in trials.values())


def test_a_failure_to_compile_is_explained(monkeypatch):
    def broken(graph, inputs):
        raise RuntimeError("No compiler")

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=broken))
    with pytest.raises(lightmeta.TrainingError, match=r"compile_losses is on.* No compiler$"):
        fit(*make("sac", compile_losses=True), 100)
