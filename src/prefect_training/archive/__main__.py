import sys

from prefect_training.archive.command import main
from prefect_training.errors import explained_exit

with explained_exit():
    main(sys.argv[1:])
