"""The script contract, the source bundle, and metrics from logs."""
