import sys

from tunebook.cli.command import main

sys.exit(main())
