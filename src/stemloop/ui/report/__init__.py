"""`stemloop report`: a run as a static HTML page, a picture and CSV tables."""
