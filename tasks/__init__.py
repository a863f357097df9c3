"""Prefect tasks. None uses Prefect's cache: a job's own records decide whether it runs."""

from prefect_training.tasks.benchmarks import (
    compare_benchmarks,
    load_benchmarks,
    measure_cluster,
    plot_benchmarks,
)
from prefect_training.tasks.cancelling import cancel_run
from prefect_training.tasks.coco import prepare_coco, unarchive
from prefect_training.tasks.data import prepare_data
from prefect_training.tasks.jobs import cancel_job, run_job, run_jobs, submit_job, wait_for_job
from prefect_training.tasks.training import download_model, train, train_seeds
from prefect_training.tasks.training_report import report_training
from prefect_training.tasks.tuning import download_best_model, report_tuning, tune
from prefect_training.tasks.world import setup_world

__all__ = [
    "cancel_job",
    "cancel_run",
    "compare_benchmarks",
    "download_best_model",
    "download_model",
    "load_benchmarks",
    "measure_cluster",
    "plot_benchmarks",
    "prepare_coco",
    "prepare_data",
    "report_training",
    "report_tuning",
    "run_job",
    "run_jobs",
    "setup_world",
    "submit_job",
    "train",
    "train_seeds",
    "tune",
    "unarchive",
    "wait_for_job",
]
