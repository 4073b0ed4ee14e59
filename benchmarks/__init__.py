"""The measurements behind docs/performance.md. `make bench` runs them all, on Debian or a relative."""
