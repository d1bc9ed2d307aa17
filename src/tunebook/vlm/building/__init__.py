"""A model without its weights, and the check that the patches leave its results alone."""
