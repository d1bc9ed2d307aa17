"""What a checkpoint holds, when one is saved, and which ones stay."""
