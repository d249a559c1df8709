"""Scripts that go through everything of a kind. The tests keep a sample of each."""
