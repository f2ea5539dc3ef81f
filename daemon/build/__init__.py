"""What all jobs share: rebuilding what changed, retrying, and builders. It imports no job."""
