"""Opening a trace, and the results, plots, reports and exports that come of it.

The figures and the words are computed in Rust. This folder checks arguments and presents results. It knows nothing of
recording or of the planners, and loads pyarrow, plotly and Ray only when they are used.
"""
