"""Run training work once, on a laptop, a Slurm cluster or SageMaker."""
