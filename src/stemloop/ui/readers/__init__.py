"""Reading run folders for the dashboard and the report. A damaged file must not break a page."""
