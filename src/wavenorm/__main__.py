"""`python -m wavenorm`."""

import sys

from wavenorm._cli import main

sys.exit(main())
