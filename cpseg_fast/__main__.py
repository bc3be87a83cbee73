import sys

from cpseg_fast.cli import main

sys.exit(main())
