"""From a study's outcome to report.json, bench_report.json and report.html."""
