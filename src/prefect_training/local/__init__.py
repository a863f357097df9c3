"""Jobs as detached processes on the worker's own machine."""
