"""The block for Amazon SageMaker."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from prefect.exceptions import MissingContextError
from prefect.logging import get_logger, get_run_logger
from pydantic import HttpUrl

from prefect_training.blocks.compute import Compute
from prefect_training.errors import InvalidInput
from prefect_training.sagemaker.settings import Settings

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping, Sequence

    from boto3 import Session

    from prefect_training.jobs.backend import Backend
    from prefect_training.jobs.findings import Finding
    from prefect_training.jobs.run import Run
    from prefect_training.sagemaker.backend import SageMakerBackend
    from prefect_training.tuning.description import Tuning
    from prefect_training.tuning.result import Trial, TuningResult
    from prefect_training.tuning.stored import StoredSearch


class SageMaker(Compute, Settings):
    """Runs trainings as SageMaker training jobs, and searches as tuning jobs or, where the tuning
    service cannot run them, with a training job for each trial.

    Example:
        ```python
        from prefect_training.blocks import SageMaker

        SageMaker(
            role_arn="arn:aws:iam::123456789012:role/training",
            output_uri="s3://my-bucket/training",
        ).save("research")
        ```
    """

    runs_own_searches = True

    _block_type_name = "SageMaker"
    _block_type_slug = "sagemaker"
    # The logo of prefect-aws's blocks.
    _logo_url = HttpUrl(
        "https://cdn.sanity.io/images/3ugk85nk/production/"
        "d74b16fe84ce626345adf235a47008fea2869a60-225x225.png"
    )

    def backend(self) -> SageMakerBackend:
        from prefect_training.sagemaker.backend import SageMakerBackend

        try:
            log = get_run_logger()
        except MissingContextError:
            log = get_logger("prefect_training")
        backend = self.priced(SageMakerBackend(self, self._session(), log, self._session))
        backend.aws.name, backend.aws.price_per_hour = backend.name, self.price_per_hour
        return self._with_awaited_data(backend)

    def forecast_costs(self, tuning: Tuning, run: Run) -> dict[str, str]:
        from prefect_training.sagemaker.search import ServiceSearch

        if self._needs_study(tuning, backend := self.backend(), run):
            return super().forecast_costs(tuning, run)
        return ServiceSearch(tuning, backend, run).forecast()

    def plan_tuning(self, tuning: Tuning | Mapping[str, Any], run: Run) -> str:
        from prefect_training.sagemaker.registry import require_group
        from prefect_training.sagemaker.search import ServiceSearch

        require_group(backend := self.backend())
        if self._needs_study(tuning, backend, run):
            return super().plan_tuning(cast("Tuning", tuning), run)
        return ServiceSearch(tuning, backend, run).plan()

    def run_tuning(
        self, tuning: Tuning | Mapping[str, Any], run: Run, on_progress: Callable[[TuningResult], None]
    ) -> TuningResult:
        from prefect_training.sagemaker.registry import register_best, require_group
        from prefect_training.sagemaker.search import ServiceSearch
        from prefect_training.sagemaker.studies import showing_a_driver

        require_group(backend := self.backend())
        if self._needs_study(tuning, backend, run):
            with showing_a_driver(backend.files, self._study(tuning, run, claim=False).stored.id):
                result = super().run_tuning(tuning, run, on_progress)
        else:
            result = ServiceSearch(tuning, backend, run).drive(on_progress)
        register_best(backend, result, run)
        return result

    def detach_tuning(
        self, tuning: Tuning | Mapping[str, Any], run: Run, owners: Sequence[str] = ()
    ) -> TuningResult:
        from prefect_training.sagemaker.search import ServiceSearch

        if self._needs_study(tuning, backend := self.backend(), run):
            raise InvalidInput(
                "detach: SageMaker's tuning service cannot run this search, so it needs a caller. "
                "Leave detach out, or start the search from a deployment."
            )
        return ServiceSearch(tuning, backend, run).drive(lambda result: None, detach=True)

    def examine(self, run: Run) -> Iterator[Finding]:
        from prefect_training.sagemaker.doctor import examine

        yield from examine(self.backend().aws)

    def find_tuning(self, name: str) -> TuningResult:
        from prefect_training.sagemaker.results import find_job, read_history
        from prefect_training.sagemaker.studies import is_study
        from prefect_training.tuning.ledger import Ledger

        backend = self.backend()
        try:
            job = find_job(backend.aws, name)
        except InvalidInput:
            if is_study(ledger := Ledger(backend.files, name.strip())):
                return ledger.result()
            raise
        return read_history(job).result

    def holder_of(self, trial: Trial, search_id: str) -> Backend:
        from prefect_training.sagemaker.studies import is_study
        from prefect_training.tuning.ledger import Ledger

        backend = self.backend()
        may_have_moved = trial.compute != backend.name and is_study(Ledger(backend.files, search_id))
        return super().holder_of(trial, search_id) if may_have_moved else backend

    def stored_searches(self, run: Run) -> list[StoredSearch]:
        return list(map(self._of_its_kind, super().stored_searches(run)))

    def stored_search(self, key: str, run: Run) -> StoredSearch:
        return self._of_its_kind(super().stored_search(key, run))

    def _backend_for_trials(self) -> SageMakerBackend:
        backend = self.backend()
        backend.serves_a_study = True
        return backend

    def _of_its_kind(self, found: StoredSearch) -> StoredSearch:
        from prefect_training.sagemaker.studies import StoredStudy, is_study

        if not is_study(found.ledger):
            return found
        return StoredStudy(self._routed(found.backend), found.id, found.key, found.run)

    def _needs_study(self, tuning: Tuning | Mapping[str, Any], backend: SageMakerBackend, run: Run) -> bool:
        from prefect_training.sagemaker.studies import needs_study
        from prefect_training.tuning.description import Tuning

        if not isinstance(tuning, Tuning):
            return False
        return needs_study(tuning, backend, run, overflows=bool(self._overflow))

    def _kind_of_search(self) -> type[StoredSearch]:
        from prefect_training.sagemaker.stored import StoredTuningJob

        return StoredTuningJob

    def _with_awaited_data(self, backend: SageMakerBackend) -> SageMakerBackend:
        from prefect_training.sagemaker.s3 import Data

        look = backend.files.look

        def foresee(location: str) -> Data | None:
            source = self._awaited.get(location, location)
            if source == location or source.startswith("s3://"):
                return look(location)
            # Only what the worker has already tells its size.
            sizes = found.sizes if "://" not in source and (found := look(source)) else {}
            name = location.rpartition("/")[2]
            return Data(location, {name: sum(sizes.values())} if name else sizes, location)

        if self._awaited:
            backend.files.look = foresee  # type: ignore[method-assign]
        return backend

    def _session(self) -> Session:
        from prefect_training.sagemaker.aws import explained, new_session

        if not self.credentials:
            return new_session(self.profile)
        try:
            from prefect_aws import AwsCredentials  # type: ignore[import-untyped]

            saved = AwsCredentials.load(self.credentials, _sync=True)
        except ImportError:
            raise InvalidInput(
                "credentials: an AwsCredentials block needs prefect-aws. Run `pip install prefect-aws`."
            ) from None
        except ValueError:
            raise InvalidInput(
                f"credentials: there is no saved block aws-credentials/{self.credentials}. "
                "See `prefect block ls`."
            ) from None
        with explained(f"sign in with aws-credentials/{self.credentials}"):
            session: Session = saved.get_boto3_session()
        return session
