#!/usr/bin/env python
"""The `metalearn` command, from a checkout."""

from metalearn.cli import main

if __name__ == "__main__":
    main()
