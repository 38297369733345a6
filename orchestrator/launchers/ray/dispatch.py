"""Hands a run to Ray Tune or Ray Train."""

from orchestrator.runs.folder import RunFolder


def run_on_ray(folder: RunFolder) -> None:
    """On whichever Ray this process has joined."""
    if folder.spec.has_trials:
        from orchestrator.launchers.ray.tune import run_search

        run_search(folder)
    else:
        from orchestrator.launchers.ray.train import run_data_parallel

        run_data_parallel(folder)
