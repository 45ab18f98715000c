// A plain title for each kind of alert.

const TITLES = {
  no_capacity: "No capacity",
  job_failed: "Job failed",
  checkpoint_stale: "No recent checkpoint",
  uploads_failing: "Checkpoints are not reaching the bucket",
  step_went_backwards: "Trainer started over",
  restore_failed: "Checkpoint cannot be restored",
  deadline_at_risk: "Deadline at risk",
  budget_exhausted: "Budget spent",
  terminate_failing: "A machine will not shut down",
  unknown_instance: "Unknown machine",
  bucket_unreachable: "Bucket unreachable",
  decision_failing: "The daemon cannot decide on a job",
  cloud_unreachable: "Cloud unreachable",
  unreadable_record: "A job's record cannot be read",
  old_daemon: "An old daemon is still running",
  replicas_short: "Too few replicas are ready",
  update_failed: "Service update stopped",
  unrecognised_checkpoints: "Checkpoints not recognised",
  checkpoint_too_slow: "Saving outlasts the notice",
  price_high: "Price is high",
  budget_warning: "Budget running low",
};

/** A newer daemon may raise a kind that a page left open has not heard of. */
export const titleOf = (kind) => TITLES[kind] ?? kind;
