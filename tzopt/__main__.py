import sys

from tzopt.cli import main

sys.exit(main())
