"""Prefect tasks. None uses Prefect's cache: a job's own records decide whether it runs."""

from prefect_training.tasks.jobs import cancel_job, run_job, run_jobs, submit_job, wait_for_job
from prefect_training.tasks.training import download_model, train
from prefect_training.tasks.tuning import download_best_model, report_tuning, tune

__all__ = [
    "cancel_job",
    "download_best_model",
    "download_model",
    "report_tuning",
    "run_job",
    "run_jobs",
    "submit_job",
    "train",
    "tune",
    "wait_for_job",
]
