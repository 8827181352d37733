import sys

from tracefit.report.cli import main

sys.exit(main())
