import sys

from vllm_cc.cli import main

sys.exit(main())
