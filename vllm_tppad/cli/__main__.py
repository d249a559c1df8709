"""`python -m vllm_tppad.cli`, for an interpreter whose scripts are not on the path."""

import sys

from vllm_tppad.cli import main

sys.exit(main())
