import sys

from tunebook.core.cli.command import main

sys.exit(main())
