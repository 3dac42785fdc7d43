"""Parquet, through pyarrow, which is an extra."""
