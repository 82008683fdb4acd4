"""Sparse rows: `RowSparse`, lookups, the buffers of a window, `sparse_rows` and `partition_tables`."""
