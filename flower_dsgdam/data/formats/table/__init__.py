"""CSV, TSV and Parquet tables.

The heuristics are confined to three modules: `duckdb_loader` (delimiter and header),
`number_parsing` (locale) and `column_types` (types and identifiers).
"""
