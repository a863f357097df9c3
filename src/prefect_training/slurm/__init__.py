"""The back end for a Slurm cluster, reached directly or over SSH."""
