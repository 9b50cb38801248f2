"""``lightmeta fit``."""

from collections.abc import Sequence
from pathlib import Path

from lightmeta.cli.planning import Plan
from lightmeta.cli.pool import Job, run_all
from lightmeta.cli.trainers import prepare_process
from lightmeta.cli.training import train


def run(arguments: Sequence[str]) -> None:
    prepare_process()
    plan = Plan(arguments)
    if plan.config.seeds is None:
        train(plan)
        return
    root = plan.config.trainer.default_root_dir
    jobs = seed_jobs(arguments, plan, plan.config.seeds, root and Path(root).expanduser())
    run_all(jobs, plan)
    # Matplotlib takes a while to import.
    from lightmeta.cli.report import report

    folders = [job.folder for job in jobs]
    # Other settings under the same name have folders such as seed-0-2, and so get report-2.html.
    suffix = folders[0].name.removeprefix(f"seed-{plan.config.seed_everything}")
    report([(None, folder) for folder in folders], folders[0].parent / f"report{suffix}.html")
    print(jobs[0].kind)


def seed_jobs(
    arguments: Sequence[str], plan: Plan, count: int, root: Path | None, label: str = ""
) -> list[Job]:
    """A run for each of ``count`` seeds, in ``root`` or else in the default folder."""
    jobs = []
    for seed in range(plan.config.seed_everything, plan.config.seed_everything + count):
        folder = [f"--trainer.default_root_dir={root / f'seed-{seed}'}"] if root else []
        own = [*arguments, "--seeds=null", f"--seed_everything={seed}", *folder]
        jobs.append(Job(f"{label} seed {seed}".lstrip(), own))
    return jobs
