"""`python -m specdec` is the `specdec` command."""

import sys

from specdec.cli.main import main

sys.exit(main())
