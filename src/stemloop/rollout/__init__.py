"""From tasks to scored traces."""
