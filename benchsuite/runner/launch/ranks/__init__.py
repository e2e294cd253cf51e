"""Controls the ranks of a job as if they were one worker."""
