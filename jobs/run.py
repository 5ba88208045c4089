"""Learn, serve and promote on a cluster. It takes the arguments of `cl-runtime run`.

ray job submit --working-dir . -- python jobs/run.py CONFIG
"""

import sys

from cl_runtime.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "run")
    main()
