import sys

from hybrid_fp4.cli import main

sys.exit(main())
