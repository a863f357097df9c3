"""One module for each format, found by being here.

A module has `NAME` and `read(document)`, which yields a list of `Reading`s for each table that it finds and
nothing for another tool's output. A table that comes again in the same file is the next run.
"""
