"""`python -m cutlass_ops`"""

import sys

from cutlass_ops.cli.main import main

sys.exit(main())
