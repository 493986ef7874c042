"""Why a build fails, where no more general error says it. docs/builds.md lists them."""

from ramet.blame import Blame
from ramet.errors import RametError


class StepFailed(RametError):
    status = 400
    code = "build_step_failed"
    blame = Blame.WORKLOAD


class StepTimedOut(StepFailed):
    code = "build_step_timed_out"


class UploadMissing(StepFailed):
    code = "build_upload_missing"
