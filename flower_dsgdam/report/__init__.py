"""Console progress, plots, summary tables and HTML reports."""
