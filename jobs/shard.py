"""Write shuffled shards on a cluster. It takes the arguments of `cl-runtime shard`.

ray job submit --working-dir . -- python jobs/shard.py CONFIG s3://BUCKET/PREFIX
"""

import sys

from cl_runtime.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "shard")
    main()
