"""``lightmeta.fit``."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightmeta.runs.cluster import starts_ranks
from lightmeta.runs.configs.mappings import Config, layers_of
from lightmeta.runs.configs.planning import Plan
from lightmeta.runs.pool import Job, run_all
from lightmeta.runs.run import Run
from lightmeta.runs.several import in_folder, seed_jobs
from lightmeta.runs.trainers import as_command
from lightmeta.runs.training import train


def fit(*configs: Config, out: str | Path | None = None, trust: Sequence[str] = (), **settings: Any) -> Any:
    """Train as ``lightmeta fit`` does, bit for bit. The same call again continues the run.

    Args:
        *configs: Shipped names, paths or mappings. Later ones win.
        out: The run folder; by default ``runs/<first config>/seed-<n>``.
        trust: The modules that a checkpoint from someone else may import.
        **settings: Top-level settings, such as ``total_steps``, which win over the configs.

    Returns:
        The ``Run`` or, with ``seeds``, a list of them.
    """
    with as_command(trust):
        plan = Plan([*layers_of(configs, settings), *([in_folder(out)] if out else [])])
        if plan.config.seeds:
            return fit_seeds(plan)
        if not starts_ranks(plan.config.trainer):
            return Run.read(train(plan))
        # Lightning would start the other ranks by running the caller's script again.
        run_all([job := Job(plan.name, plan.given)], plan)
        return Run.read(job.folder)


def fit_seeds(plan: Plan) -> list[Run]:
    """Train the plan's ``seeds`` side by side, and write their report."""
    root = plan.config.trainer.default_root_dir
    run_all(jobs := seed_jobs(plan, plan.config.seeds, root and Path(root).expanduser()), plan)
    # Matplotlib takes a while to import.
    from lightmeta.runs.reporting import group_in, report

    folders = [job.folder for job in jobs]
    # Other settings under the same name have folders such as seed-0-2, and so get report-2.html.
    suffix = folders[0].name.removeprefix(f"seed-{plan.config.seed_everything}")
    report([(None, folder) for folder in folders], folders[0].parent / f"report{suffix}.html")
    print(jobs[0].kind)
    runs = [Run.read(folder) for folder in folders]
    sampled = runs[0].result.get("sampled_tasks", False)
    if contest := group_in(plan.name, folders).contest(sampled=sampled):
        print(contest.sentences())
    return runs
