"""The loop around the pass, and the small servers that go with it."""
