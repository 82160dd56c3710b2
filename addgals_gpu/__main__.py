"""``python -m addgals_gpu`` is the ``addgals`` command."""

from addgals_gpu.cli import main

main()
