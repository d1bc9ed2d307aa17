"""A module for each kind of data file. `rows._open` chooses among them."""
