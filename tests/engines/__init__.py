"""Tests against real data platforms. `scripts/test-engines NAME...` runs `test_NAME.py`."""
