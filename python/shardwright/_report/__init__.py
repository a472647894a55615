"""A plan as people see it: its estimate, as text and as a page. It works on plain JSON."""
