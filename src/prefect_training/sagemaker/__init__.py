"""Trainings and searches as SageMaker's own training and tuning jobs."""
