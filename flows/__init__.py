"""Flows that chain the tasks. Each module also runs as a script, and has `main(argv)` for the command."""
