import sys

from rbserver.cli.main import main

sys.exit(main())
