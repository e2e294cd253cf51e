"""What the reason of a pending job means.

Most reasons describe only the scheduler's latest try, and prove nothing. For example, Slurm 23.11 and 24.05 without
accounting give InvalidAccount to jobs that start later. Such jobs wait until the sweep's deadline.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable

from benchsuite.sweep.slurm.client import Job

# What Slurm shows must last this long: a requeued job passes through a final state, and NFS shows files late.
GRACE_S = 3
LIMIT_PATIENCE_S = 15 * 60
# Slurm has stopped trying to start the job.
_GIVEN_UP = re.compile(r"DependencyNeverSatisfied|JobHoldMaxRequeue|requeued.held")
# The job alone breaks a limit, so the end of other jobs cannot help.
_BREAKS_A_LIMIT = re.compile(r"PartitionTimeLimit|(QOS|Assoc)Max\w*Per(Job|Node)(Limit)?|QOSMin\w+")
_ORDINARY = ("None", "Resources", "Priority", "JobArrayTaskLimit", "Dependency", "BeginTime")


def patience_s(job: Job) -> float:
    """How long the job must keep its reason before that proves that it cannot start."""
    if job.is_pending and _GIVEN_UP.search(job.reason):
        return GRACE_S
    if job.is_pending and _BREAKS_A_LIMIT.fullmatch(job.reason) and not job.has_choice:
        return LIMIT_PATIENCE_S
    return math.inf


def summary(jobs: Iterable[Job]) -> list[str]:
    """Only the reasons that may need the user's action."""
    reasons = Counter(job.reason for job in jobs if job.is_pending and job.reason not in _ORDINARY)
    return [f"{count} job(s) pending. Slurm's reason: {reason}" for reason, count in reasons.most_common()]
