"""Self-contained HTML pages: the templates, their charts, and filling them."""
