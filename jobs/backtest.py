"""Replay history on a cluster. It takes the arguments of `cl-runtime backtest`.

ray job submit --working-dir . -- python jobs/backtest.py CONFIG
"""

import sys

from cl_runtime.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "backtest")
    main()
