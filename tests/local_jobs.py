"""A fixture that does a local grid's jobs in this process, which has torch loaded already."""

from dataclasses import dataclass, field

import pytest

from metalearn.cluster import local
from metalearn.cluster.job import Job
from metalearn.engine.signals import stop_requests
from metalearn.engine.world import joined_world
from metalearn.errors import UserError
from metalearn.files import write_json


@dataclass
class Jobs:
    before: object = lambda: None
    """Called between a job's launch and its start."""
    errors: list = field(default_factory=list)


@pytest.fixture
def jobs_in_process(monkeypatch):
    jobs = Jobs()

    class OneRank:
        size, stopping = 1, False

        def __init__(self, *_):
            pass

        def begin(self, attempt, to_log):
            self.attempt = attempt

        def finished(self):
            jobs.before()
            try:
                with joined_world() as world, stop_requests() as stop:
                    findings = Job.model_validate_json(self.attempt.job.read_bytes()).perform(
                        world, stop
                    )
            except UserError as error:
                jobs.errors.append(str(error))
                self.attempt.fail(0, str(error))
                raise
            write_json(self.attempt.outcome, findings)
            return True

        def close(self):
            pass

    monkeypatch.setattr(local, "WorkerPool", OneRank)
    monkeypatch.setattr(local, "POLL_SECONDS", 0)
    return jobs
