"""Runs `tailrace` as if its container had as many bytes of memory as the first argument says."""

import sys

import psutil

from tailrace import host

if __name__ == "__main__":
    limit = int(sys.argv[1])
    host.free_memory = lambda: limit - psutil.Process().memory_info().rss
    from tailrace.cli import main

    main(sys.argv[2:])
