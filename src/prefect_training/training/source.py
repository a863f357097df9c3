"""The released home of `source_files`."""

from prefect_training.files.ignoring import source_files as source_files
