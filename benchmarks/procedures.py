"""From cases to their finished runs. The same call again continues them."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import lightmeta
from case import Case, Figures
from demonstrating import demonstrate
from lightmeta import Run, cli
from lightmeta.runs.configs.layers import read_file

DOCS = Path(__file__).resolve().parents[1] / "docs"
# The drone with a colour that nothing reads.
PAINTED = "\n\nclass Painted(Drone):\n    colour = 0.0\n"


class Outcome(NamedTuple):
    """Each seed's run, the test of it that counts, and its seconds; and what ``compare`` found."""

    trained: list[Run]
    tested: list[Run]
    seconds: list[float]
    pooled: Figures


def provide_examples(folder: Path) -> None:
    """Make the docs' own envs importable."""
    folder.mkdir(parents=True, exist_ok=True)
    for module, page, more in [("motor", "own-env.md", ""), ("drone", "tutorial.md", PAINTED)]:
        blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)
        code = next(block for block in blocks if f"class {module.title()}(" in block)
        (folder / f"{module}.py").write_text(code + more, encoding="utf-8")
    sys.path.insert(0, str(folder))


def written_once(logs: Path, write: Callable[[], object]) -> float:
    """The seconds that it took to ``write`` these ``logs``, now or in an earlier call."""
    if not (timed := logs.with_name(f"{logs.name}.seconds")).exists():
        start = time.perf_counter()
        write()
        timed.write_text(str(time.perf_counter() - start))
    return float(timed.read_text())


@dataclass
class Bench:
    """Trains any of the ``cases`` below ``folder``, with so many ``jobs`` at once or else on all cores."""

    cases: dict[str, Case]
    folder: Path
    jobs: int | None = None
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    def train(self, names: list[str]) -> Iterator[str]:
        """Yield each of ``names`` once it is among the ``outcomes``."""
        needed = [need for name in names if (need := self.cases[name].needs)]
        if needed:
            yield from (name for name in self.train(list(dict.fromkeys(needed))) if name in names)
        grids: dict[str, list[str]] = {}
        for name in [name for name in names if name not in self.outcomes]:
            case = self.cases[name]
            if alone := {"compare": self._compare, "reuse": self._reuse, "peer": self._peer}.get(
                case.procedure
            ):
                alone(name)
                yield name
            else:
                # A run on several devices would leave fewer places for all the others.
                grids.setdefault(repr([case.config, case.settings.get("trainer.devices")]), []).append(name)
        for grid in grids.values():
            self._benchmark(grid)
            yield from grid

    def _benchmark(self, names: list[str]) -> None:
        """The cases of one config train side by side, each as an env of one benchmark."""
        config = self.cases[names[0]].config
        method = config.removesuffix(".yaml").replace("/", "-") if isinstance(config, str) else "control"
        parts = {name: self._parts(name) for name in names}
        # Each names its env, even if that is the config's own.
        shipped = read_file(config).data.get("env") if isinstance(config, str) else None
        envs = {env: {"data.env": shipped} | settings for own in parts.values() for env, settings, _ in own}
        out = self.folder / method
        study = lightmeta.benchmark(methods={method: config}, envs=envs, out=out, jobs=self.jobs)
        for name, own in parts.items():
            runs = [(run, earlier) for env, _, earlier in own for run in study.runs[method, env]]
            self._finish(name, [run for run, _ in runs], [earlier for _, earlier in runs])

    def _parts(self, name: str) -> list[tuple[str, dict[str, Any], float]]:
        """A case's envs, with their settings and the seconds of what came before.

        It has several if each seed starts from something of its own.
        """
        case = self.cases[name]
        if case.procedure == "fit":
            return [(name, case.settings | {"seeds": case.seeds}, 0)]
        starts = [getattr(self, f"_{case.procedure}")(case, seed) for seed in range(case.seeds)]
        return [
            (f"{name}.{seed}", case.settings | start | {"seed_everything": seed, "seeds": 1}, seconds)
            for seed, (start, seconds) in enumerate(starts)
        ]

    def _collect(self, case: Case, seed: int) -> tuple[dict[str, Any], float]:
        env = case.data["env"]
        logs = self.folder / "logs" / f"{env}-{seed}"
        flags = ["--config=collect.yaml", f"--data.env={env}", f"--seed_everything={seed}", f"--out={logs}"]
        return {"data.path": logs}, written_once(logs, lambda: cli.main(["collect", *flags]))

    def _demonstrate(self, case: Case, seed: int) -> tuple[dict[str, Any], float]:
        logs = self.folder / "scripted" / re.sub(r"\W+", "-", f"{case.data} {seed}").strip("-")
        env = lightmeta.TaskDataModule(**case.data).family.make()
        return {"data.path": logs}, written_once(logs, lambda: demonstrate(env, logs, seed))

    def _cluster(self, _: Case, seed: int) -> tuple[dict[str, Any], float]:
        run = lightmeta.fit("clustering.yaml", out=self.folder / "clusters" / str(seed), seed_everything=seed)
        return {"data.clusters": run.checkpoint}, run.result["seconds"]

    def _tune(self, case: Case, seed: int) -> tuple[dict[str, Any], float]:
        return {"init_from": self.outcomes[case.needs].trained[seed].checkpoint}, 0

    def _compare(self, name: str) -> None:
        case, out = self.cases[name], self.folder / name
        study = lightmeta.compare(case.config, case.settings, out=out, seeds=case.seeds, jobs=self.jobs)
        pooled = {f"{who}_{key}": value for who, each in study.result.items() for key, value in each.items()}
        self._finish(name, study.runs["adaptive"], pooled=pooled)

    def _reuse(self, name: str) -> None:
        case = self.cases[name]
        self._finish(name, self.outcomes[case.needs].trained[: case.seeds])

    def _peer(self, name: str) -> None:
        import peer

        case = self.cases[name]
        results = [peer.train_and_test(case.data, case.steps, seed) for seed in range(case.seeds)]
        self._finish(name, [Run(None, "", result) for result in results])

    def _finish(
        self, name: str, runs: list[Run], earlier: list[float] | None = None, pooled: Figures | None = None
    ) -> None:
        tested = runs
        if retest := self.cases[name].retest:
            flags, out = {f"data.{key}": value for key, value in retest.items()}, self.folder / "tests" / name
            tested = [
                lightmeta.test(flags, ckpt_path=run.checkpoint, out=out / f"seed-{seed}")
                for seed, run in enumerate(runs)
            ]
        seconds = [run.result["seconds"] + (earlier[seed] if earlier else 0) for seed, run in enumerate(runs)]
        self.outcomes[name] = Outcome(runs, tested, seconds, pooled or {})
