"""A module for each ground-truth format. `xml_files` and `documents.opening` choose among them."""
