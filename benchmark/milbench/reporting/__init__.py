"""The figures and the HTML page."""
