"""Run training work once, on a laptop, a Slurm cluster or SageMaker."""

# This file is also read inside jobs, where nothing may be installed, so every export is loaded on first use.
TYPE_CHECKING = False  # Importing `typing` would double the cost of importing this package.
if TYPE_CHECKING:
    from prefect_training.coco.check import InvalidDataset as InvalidDataset
    from prefect_training.coco.dataset import CocoDataset as CocoDataset
    from prefect_training.coco.dataset import Dataset as Dataset
    from prefect_training.errors import InvalidInput as InvalidInput
    from prefect_training.errors import TrainingError as TrainingError
    from prefect_training.errors import TransientError as TransientError
    from prefect_training.jobs.failures import JobFailed as JobFailed
    from prefect_training.jobs.failures import StaleResult as StaleResult
    from prefect_training.jobs.failures import WaitTimedOut as WaitTimedOut
    from prefect_training.jobs.job import Job as Job
    from prefect_training.jobs.job import Ranks as Ranks
    from prefect_training.jobs.resources import Resources as Resources
    from prefect_training.jobs.retry import RetryPolicy as RetryPolicy
    from prefect_training.jobs.states import JobResult as JobResult
    from prefect_training.jobs.states import JobState as JobState
    from prefect_training.jobs.tracked import JobHandle as JobHandle
    from prefect_training.tasks.data import prepare_data as prepare_data
    from prefect_training.training.description import Training as Training
    from prefect_training.training.metric import Metric as Metric
    from prefect_training.training.model import Model as Model
    from prefect_training.training.model import NoModel as NoModel
    from prefect_training.training.result import TrainingResult as TrainingResult
    from prefect_training.tuning.description import Tuning as Tuning
    from prefect_training.tuning.result import Trial as Trial
    from prefect_training.tuning.result import TuningFailed as TuningFailed
    from prefect_training.tuning.result import TuningResult as TuningResult
    from prefect_training.tuning.space import Categorical as Categorical
    from prefect_training.tuning.space import Float as Float
    from prefect_training.tuning.space import Integer as Integer

_EXPORTS = {
    "coco.check": ["InvalidDataset"],
    "coco.dataset": ["CocoDataset", "Dataset"],
    "errors": ["InvalidInput", "TrainingError", "TransientError"],
    "jobs.failures": ["JobFailed", "StaleResult", "WaitTimedOut"],
    "jobs.job": ["Job", "Ranks"],
    "jobs.resources": ["Resources"],
    "jobs.retry": ["RetryPolicy"],
    "jobs.states": ["JobResult", "JobState"],
    "jobs.tracked": ["JobHandle"],
    "tasks.data": ["prepare_data"],
    "training.description": ["Training"],
    "training.metric": ["Metric"],
    "training.model": ["Model", "NoModel"],
    "training.result": ["TrainingResult"],
    "tuning.description": ["Tuning"],
    "tuning.result": ["Trial", "TuningFailed", "TuningResult"],
    "tuning.space": ["Categorical", "Float", "Integer"],
}

if not TYPE_CHECKING:
    __all__ = [name for names in _EXPORTS.values() for name in names]

    def __getattr__(name: str) -> object:
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(__import__(f"{__name__}.{module}", fromlist=[name]), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
