"""The splitter: it runs any program on a part of the examples at a time, and returns the unsplit result."""
