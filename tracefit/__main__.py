"""The entry point of `python -m tracefit`, which runs the same command line as `tracefit`."""

import sys

from tracefit.report.cli import main

sys.exit(main())
