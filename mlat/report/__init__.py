"""Reports on result files.

`summary` reads the files into the records of `schema`, using `analysis`. `views` turns records
into tables, charts and findings, `renderers` turns those into text, and `writer` saves it.
`gates` checks a summary against limits.

A new section of the summary reaches the table, Markdown and LaTeX formats through
`views.tables.create_tables`, the plot files through `views.charts.create_charts`, CSV through
`renderers.csv`, and HTML through `templates/report.html`. JSON needs no change.
"""
