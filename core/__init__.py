"""What the recipes share. docs/core.md lists the public names."""
