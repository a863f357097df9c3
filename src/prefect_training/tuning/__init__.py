"""Search spaces, the Optuna study, and results with their plots."""
