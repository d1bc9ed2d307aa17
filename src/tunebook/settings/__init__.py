"""The flags, in groups. Each says which verbs read it, and what it affects."""
