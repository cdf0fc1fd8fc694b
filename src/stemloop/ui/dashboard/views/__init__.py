"""The dashboard's views. Each has a `draw` function, which Streamlit calls on every redraw."""
