"""How every command writes its files: atomically, under a lock, and never over an input or a run."""
