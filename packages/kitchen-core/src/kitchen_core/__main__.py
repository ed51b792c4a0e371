"""`python -m kitchen_core` is the `kitchen` command."""

from kitchen_core._cli import main

raise SystemExit(main())
