"""A search for settings, behind ``lightmeta tune``."""

import importlib.util
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from lightmeta.constraints import excess
from lightmeta.data.online import evaluation_of
from lightmeta.errors import ConfigError, TrainingError
from lightmeta.report.runs import read_run
from lightmeta.runs import search_space
from lightmeta.runs.configs.files import as_yaml, read_config
from lightmeta.runs.configs.layers import Flag, Layer
from lightmeta.runs.configs.planning import Plan
from lightmeta.runs.folder import CONFIG
from lightmeta.runs.pool import Job, places, side_by_side
from lightmeta.runs.several import build, in_folder, study_folder
from lightmeta.runs.trainers import prepare_process
from lightmeta.settings import checks
from lightmeta.settings.comparing import SURROUNDING_KEYS, differences
from lightmeta.storage.files import as_text, publishing, write_rows
from lightmeta.storage.migrations import migrate_config
from lightmeta.wording import number

# A trial is judged at each tenth of the budget from the fourth, once so many others have finished.
STAGES, FIRST_STAGE, FINISHED_FIRST = 10, 4, 4
# A score is the mean of so many of the last validations, since one alone can be luck.
LAST_VALIDATIONS = 3
LEAST_ROUNDS = 5
DIVERGED = "became NaN or infinite"


def tune(layers: Sequence[Layer], out: str | None, trials: int, ranges: str | None) -> None:
    """Go on until ``trials`` have ended, within the method's own ``ranges`` unless there are the user's."""
    prepare_process()
    plan = Plan(layers)
    folder = study_folder(out or plan.config.trainer.default_root_dir or f"runs/{plan.name}-tune")
    # So that it takes its budget from its own first trial, and from no run in the default folder.
    plan = Plan([*layers, in_folder(folder / "trial-0")])
    checks.positive(trials=trials)
    # TPE learns only from trials that have ended. All at once, they would be a random search.
    plan.config.jobs = plan.config.jobs or min(len(places(plan)), max(2, trials // LEAST_ROUNDS))
    if importlib.util.find_spec("optuna") is None:
        raise ConfigError("tune needs the tune extra. Install it: pip install optuna")
    if plan.config.seeds or not plan.config.total_steps:
        raise ConfigError("tune gives each trial one seed and one budget. Set total_steps, and no seeds.")
    built = build(plan)
    if evaluation_of(built.data) is None:
        raise ConfigError("tune needs validation tasks to score on. Set data.env.")
    own = search_space.default_space(plan.settings, has_numbers=bool(built.data.spec.actions.numbers))
    space = search_space.users_space(ranges, plan.settings) if ranges else own
    example = {
        key: each.sample(np.random.default_rng(0)) for key, each in search_space.distributions(space).items()
    }
    if (
        other := Plan([*plan.given, *_flags(example)]).config.model.class_path
    ) != plan.config.model.class_path:
        raise ConfigError(
            f"--space names a setting of {other}, but the config trains {plan.config.model.class_path}."
        )
    try:
        with FileLock(folder / ".tune.lock", blocking=False):
            search = Search(folder, plan, space)
            search.run(trials)
            search.report()
    except Timeout:
        raise ConfigError(f"Another process is tuning in {folder}. Wait for it, or set --out.") from None


def _flags(values: dict[str, Any]) -> list[Flag]:
    return [
        Flag(f"--{key}", value if isinstance(value, str) else json.dumps(value))
        for key, value in values.items()
    ]


class Search:
    """An Optuna study in ``folder``, whose trials are runs there. The first has the config's own settings."""

    def __init__(self, folder: Path, plan: Plan, space: dict[str, Any]) -> None:
        import optuna
        from optuna.storages.journal import JournalFileBackend

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.folder, self.plan, self.states = folder, plan, optuna.trial.TrialState
        self.variation, self.trials = search_space.distributions(space), dict[Job, Any]()
        # One line for each event, so a kill loses at most the last. The folder's own lock guards it.
        if (log := folder / "study.log").exists():
            # Optuna would append to half a line, and never read the file again.
            os.truncate(log, log.read_bytes().rfind(b"\n") + 1)
        journal = JournalFileBackend(str(log), _NoLock())  # type: ignore[arg-type]
        self.storage = optuna.storages.JournalStorage(journal)
        pruner = optuna.pruners.MedianPruner(n_startup_trials=FINISHED_FIRST, n_warmup_steps=FIRST_STAGE)
        self.study = optuna.create_study(
            storage=self.storage, study_name="tune", direction="maximize", pruner=pruner, load_if_exists=True
        )
        wanted = json.loads(json.dumps(plan.settings | {"space": space}))
        stored = migrate_config(self.study.user_attrs.get("settings", wanted))
        if changed := differences(stored, wanted, without=SURROUNDING_KEYS):
            raise ConfigError(
                f"{folder} holds a search with other settings: {'; '.join(changed)}. Set --out."
            )
        self.study.set_user_attr("settings", wanted)
        # The same seed again would repeat the first trials' draws.
        seed = (plan.config.seed_everything + len(self.study.trials)) % 2**32
        self.study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=6)

    def run(self, count: int) -> None:
        """Go on until ``count`` trials have ended."""
        import optuna

        begun = self.study.get_trials(states=[self.states.RUNNING])
        study = self.storage.get_study_id_from_name("tune")
        ids = [self.storage.get_trial_id_from_study_id_trial_number(study, each.number) for each in begun]
        new = max(0, count - len(self.study.trials))

        def jobs() -> Iterator[Job]:
            yield from (self._job(optuna.Trial(self.study, each)) for each in ids)
            yield from (self._job(self.study.ask()) for _ in range(new))

        with closing(side_by_side(jobs(), len(ids) + new, [self.plan], self._drops)) as ended:
            for job in ended:
                self._tell(job)

    def _job(self, trial: Any) -> Job:
        values = search_space.suggest(trial, self.variation) if trial.number else {}
        trial.set_user_attr("values", values)
        folder = in_folder(self._folder_of(trial))
        job = Job(f"trial {trial.number}", [*self.plan.given, *_flags(values), folder], tests=False)
        self.trials[job] = trial
        return job

    def _folder_of(self, trial: Any) -> Path:
        return self.folder / f"trial-{trial.number}"

    def _drops(self, job: Job) -> bool:
        assert job.validation
        (steps, score), trial = job.validation, self.trials[job]
        stage = STAGES * steps // self.plan.config.total_steps
        if (
            stage >= STAGES
            or stage in self.study.get_trials(deepcopy=False)[trial.number].intermediate_values
        ):
            return False
        trial.report(score, stage)
        return bool(trial.number) and trial.should_prune()

    def _tell(self, job: Job) -> None:
        trial = self.trials[job]
        if job.is_done:
            run = read_run(job.folder, read_config(job.folder / CONFIG))
            if not len(run.curve):
                raise ConfigError("tune needs validations, but the run made none. Leave them on.")
            score = run.curve[-LAST_VALIDATIONS:, 1].mean()
            costs = {name: curve[-LAST_VALIDATIONS:, 1].mean() for name, curve in run.cost_curves.items()}
            trial.set_user_attr("broke", [name for name, limit in run.limits.items() if costs[name] > limit])
            trial.set_user_attr("excess", float(excess(costs, run.limits.items())))
            self.study.tell(trial, float(score if run.measure == "return" else -score))
        elif job.error and not (
            isinstance(job.error, TrainingError | ConfigError) if trial.number else DIVERGED in str(job.error)
        ):
            raise job.error  # No other values would mend it, so the trial waits for the next launch.
        else:
            self.study.tell(trial, state=self.states.FAIL if job.error else self.states.PRUNED)

    def report(self) -> None:
        """Write ``trials.csv`` and ``best.yaml``."""
        rows = [
            {"trial": each.number, "state": each.state.name.lower(), "score": each.value}
            | ({"broke": as_text(", ".join(broke))} if (broke := each.user_attrs.get("broke")) else {})
            | {key: as_text(value) for key, value in each.user_attrs.get("values", {}).items()}
            for each in self.study.trials
        ]
        with publishing(self.folder / "trials.csv") as file:
            write_rows(file, rows)
        if not (finished := self.study.get_trials(states=[self.states.COMPLETE])):
            raise TrainingError("No trial has finished. Try another --space, with another --out.")
        best = max(finished, key=lambda each: (-each.user_attrs.get("excess", 0), each.value))
        if broke := best.user_attrs.get("broke"):
            print(f"No trial kept all of its limits in validation. The best broke {', '.join(broke)}.")
        own = self.study.trials[0]
        settings = read_config(self._folder_of(best) / CONFIG)
        settings["trainer"]["default_root_dir"] = None
        with publishing(self.folder / "best.yaml") as file:
            file.write(as_yaml(settings))
        changes = (
            " ".join(f"{each.key}={each.value}" for each in _flags(best.user_attrs["values"]))
            or "the config as it is"
        )
        print(
            f"The best is trial {best.number}, with a validation score of {number(best.values[0])}: {changes}"
        )
        if best.number and own.value is not None:
            print(f"The config as it is scored {number(own.value)}.")
        print(f"Part of that is chance. To test it: lightmeta fit --config {self.folder / 'best.yaml'}")


class _NoLock:
    """Optuna's own lock is a file, which a killed process would leave behind."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass
