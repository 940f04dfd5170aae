"""The shell of the HTML report, its charts and its CSV files. It knows no analysis: each brings a `ReportSection`."""
