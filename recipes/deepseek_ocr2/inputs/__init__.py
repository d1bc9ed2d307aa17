"""From users' files to what data.py makes samples of."""
