"""`python -m patchline`."""

from patchline.cli import main

main()
