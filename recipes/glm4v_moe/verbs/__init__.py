"""The other verbs, the demo and the export's card."""
