"""What a training runs, in which environment, and what it reports. Some modules also run inside jobs."""
